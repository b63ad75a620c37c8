pkg_check_modules(zlib REQUIRED IMPORTED_TARGET GLOBAL zlib)
target_link_libraries(tiercel PRIVATE PkgConfig::zlib)
