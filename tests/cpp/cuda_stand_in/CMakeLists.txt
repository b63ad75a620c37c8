# Stands in for NVIDIA's driver and libraries; see docs/cuda-stand-in.md. Nothing here is installed.

get_target_property(module_sources tiercel_cuda SOURCES)
if(NOT module_sources MATCHES "nccl/links.cpp")
  message(STATUS "The stand-in for CUDA needs NCCL's header, so its tests are left out.")
  return()
endif()
include(${PROJECT_SOURCE_DIR}/cmake/onednn.cmake)
get_target_property(nvidia_headers tiercel_cuda INCLUDE_DIRECTORIES)

add_library(
  cuda_stand_in SHARED
  cublas.cpp
  driver.cpp
  gpu.cpp
  memory.cpp
  nccl.cpp
  peers.cpp
  processor.cpp
  product.cpp
  rules.cpp
  runtime.cpp
  runtime_memory.cpp
  streams.cpp)
tiercel_compile_by_folder(cuda_stand_in)
set_target_properties(cuda_stand_in PROPERTIES OUTPUT_NAME cuda SOVERSION 1)
target_sources(cuda_stand_in PRIVATE $<TARGET_OBJECTS:cuda_emulator>)
target_include_directories(cuda_stand_in PUBLIC .. ${PROJECT_SOURCE_DIR}/src)
target_include_directories(cuda_stand_in SYSTEM PUBLIC ${nvidia_headers} PRIVATE ${DNNL_INCLUDE_DIR})
target_compile_definitions(cuda_stand_in
                           PRIVATE STAND_IN_PROCESSOR="${CMAKE_CURRENT_BINARY_DIR}/stand_in_processor")
target_compile_options(cuda_stand_in PRIVATE -O1 -ftree-vectorize)
target_link_libraries(cuda_stand_in PRIVATE ${DNNL_LIBRARY} Threads::Threads ${CMAKE_DL_LIBS})
target_link_options(cuda_stand_in PRIVATE LINKER:--no-undefined LINKER:-Bsymbolic-functions)

add_executable(stand_in_processor processor_main.cpp)
target_link_libraries(stand_in_processor PRIVATE cuda_stand_in)

# Builds a library's kernels as C++, for the stand-in to launch.
function(use_stand_in library)
  target_include_directories(${library} BEFORE PRIVATE ../cuda_kernels/shim)
  target_compile_definitions(${library} PRIVATE TIERCEL_STAND_IN)
  target_compile_options(${library} PRIVATE -ffp-contract=off -Wno-unknown-pragmas
                         -fno-semantic-interposition -fsanitize=alignment
                         -fsanitize-undefined-trap-on-error)
  target_link_libraries(${library} PUBLIC cuda_stand_in)
  target_link_options(${library} PRIVATE LINKER:--no-undefined LINKER:-Bsymbolic-functions)
  add_dependencies(${library} stand_in_processor)
endfunction()

# The CUDA module: the very objects of its host code, but for cuDNN's, and its kernels in one file.
list(FILTER module_sources INCLUDE REGEX "\\.cu$")
list(APPEND module_sources cuda_kernels/documented_cudnn.cpp cuda_stand_in/cudnn_graphs.cpp)
list(TRANSFORM module_sources REPLACE ".+" "#include \"\\0\"\n")
string(JOIN "" includes ${module_sources})
file(CONFIGURE OUTPUT kernels.cpp CONTENT "${includes}")
add_library(
  stand_in_module MODULE
  ${CMAKE_CURRENT_BINARY_DIR}/kernels.cpp
  "$<FILTER:$<TARGET_OBJECTS:tiercel_cuda>,EXCLUDE,(\\.cu|(sdpa_graph|without_cudnn)\\.cpp)\\.o$>")
set_target_properties(stand_in_module PROPERTIES OUTPUT_NAME tiercel_cuda)
use_stand_in(stand_in_module)
target_link_libraries(stand_in_module PRIVATE tiercel_cuda_logic ${CMAKE_DL_LIBS})
target_link_options(stand_in_module PRIVATE LINKER:--exclude-libs,ALL LINKER:--as-needed)
configure_file(run.in run @ONLY)

# The stand-in must notice the mistakes that it is there to find.
add_library(stand_in_test_kernels SHARED tests/kernels.cpp)
use_stand_in(stand_in_test_kernels)
add_executable(cuda_stand_in_tests tests/cublas_test.cpp tests/module_test.cpp tests/nccl_test.cpp
                                   tests/runtime_test.cpp)
tiercel_compile_by_folder(cuda_stand_in_tests)
target_compile_options(cuda_stand_in_tests PRIVATE -O0)
target_link_libraries(cuda_stand_in_tests PRIVATE stand_in_test_kernels cuda_test_support)
add_dependencies(cuda_stand_in_tests stand_in_module)
add_test(NAME cuda_stand_in COMMAND ${CMAKE_CURRENT_BINARY_DIR}/run $<TARGET_FILE:cuda_stand_in_tests>)

add_test(NAME cuda_stand_in_device COMMAND ${CMAKE_CURRENT_BINARY_DIR}/run $<TARGET_FILE:gpu_tests> --gtest_filter=GpuDevice.*)
set_tests_properties(cuda_stand_in_device PROPERTIES ENVIRONMENT TIERCEL_REQUIRE_GPU=1
                                                     FAIL_REGULAR_EXPRESSION "CUDA stand-in:")
