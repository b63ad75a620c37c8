# What `cmake --install` gives: the package that find_package(tiercel) finds.
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

# The entry points, whose names are a promise. docs/installing.md lists them.
set(headers
    comm/cores.h
    comm/job.h
    core/activity.h
    core/error.h
    data/token_file.h
    engine/evaluation.h
    engine/generation.h
    engine/train.h)
# What those include.
list(APPEND headers
     backend/operations.h
     comm/communicator.h
     comm/grid.h
     core/dtype.h
     core/file.h
     core/hash.h
     core/outage.h
     core/range.h
     core/stopwatch.h
     core/tensor.h
     data/batches.h
     data/goldfish.h
     data/token_format.h
     job/checkpoint_options.h
     engine/inference_site.h
     plan/budget/least_memory.h
     job/inference_options.h
     job/observer.h
     job/shared_options.h
     engine/sampling.h
     job/train_options.h
     optim/settings.h
     passes/row_scores.h)
foreach(header ${headers})
  cmake_path(GET header PARENT_PATH folder)
  install(FILES src/tiercel/${header} DESTINATION ${CMAKE_INSTALL_INCLUDEDIR}/tiercel/${folder})
endforeach()

# It is installed as a shared library, which knows its own dependencies, and which finds the MPI and
# CUDA modules beside itself wherever the prefix is moved.
find_package(fmt REQUIRED)
add_library(tiercel_shared SHARED $<TARGET_OBJECTS:tiercel>)
target_compile_features(tiercel_shared INTERFACE cxx_std_20)
target_compile_definitions(tiercel_shared INTERFACE FMT_DEPRECATED_HEAVY_CORE) # As for `tiercel`.
target_link_libraries(tiercel_shared PUBLIC fmt::fmt PRIVATE tiercel)
target_link_options(tiercel_shared PRIVATE LINKER:-Bsymbolic-functions)
set_target_properties(
  tiercel_shared
  PROPERTIES EXPORT_NAME tiercel
             OUTPUT_NAME tiercel
             LINKER_LANGUAGE CXX
             VERSION ${PROJECT_VERSION} # Structs gain members, so no two versions share an ABI.
             INSTALL_RPATH_USE_LINK_PATH ON)
install(TARGETS tiercel_shared EXPORT tiercel-targets INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
foreach(module tiercel_mpi tiercel_cuda)
  if(TARGET ${module})
    install(TARGETS ${module} LIBRARY DESTINATION ${CMAKE_INSTALL_LIBDIR})
  endif()
endforeach()

set(package ${CMAKE_INSTALL_LIBDIR}/cmake/tiercel)
configure_file(cmake/tiercel-config.cmake.in package/tiercel-config.cmake @ONLY)
write_basic_package_version_file(package/tiercel-config-version.cmake COMPATIBILITY SameMajorVersion)
install(EXPORT tiercel-targets NAMESPACE tiercel:: DESTINATION ${package})
install(DIRECTORY ${PROJECT_BINARY_DIR}/package/ DESTINATION ${package})
