include(CheckLibraryExists)

pkg_check_modules(libcurl REQUIRED IMPORTED_TARGET GLOBAL libcurl>=7.75)
pkg_check_modules(liburing REQUIRED IMPORTED_TARGET GLOBAL liburing)
pkg_check_modules(libxxhash REQUIRED IMPORTED_TARGET GLOBAL libxxhash>=0.8)
target_link_libraries(tiercel PRIVATE PkgConfig::libcurl PkgConfig::liburing PkgConfig::libxxhash)

# Only some builds of xxHash choose their vector width at run time.
check_library_exists("${libxxhash_LINK_LIBRARIES}" XXH3_64bits_dispatch "" TIERCEL_XXH3_DISPATCH)
if(TIERCEL_XXH3_DISPATCH AND EXISTS "${libxxhash_INCLUDEDIR}/xxh_x86dispatch.h")
  set_source_files_properties(checksum.cpp TARGET_DIRECTORY tiercel
                              PROPERTIES COMPILE_DEFINITIONS TIERCEL_XXH3_DISPATCH)
endif()
