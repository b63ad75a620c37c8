# libtiercel_cuda.so, which is loaded only where there is a GPU.

set(TIERCEL_CUDA AUTO CACHE STRING "Build the CUDA module: ON, OFF, or AUTO for where nvcc is found")
set(TIERCEL_CUDA_ARCHITECTURES "" CACHE STRING "GPUs to compile for, as in CUDA_ARCHITECTURES")

set(root ${PROJECT_SOURCE_DIR}/src/tiercel)

# What needs no GPU is built and tested everywhere.
add_library(
  tiercel_cuda_logic STATIC EXCLUDE_FROM_ALL
  ${root}/backend/cuda/gemm_plan.cpp
  ${root}/comm/nccl/exchange_plan.cpp
  ${root}/comm/nccl/watchdog.cpp
  notifier.cpp)
target_link_libraries(tiercel_cuda_logic PUBLIC tiercel)
tiercel_compile_by_folder(tiercel_cuda_logic)

if(NOT TIERCEL_CUDA)
  return()
endif()

include(CheckLanguage)
if(NOT CMAKE_CUDA_COMPILER)
  unset(CMAKE_CUDA_COMPILER CACHE) # Look again: nvcc may have come since.
  check_language(CUDA)
endif()
if(CMAKE_CUDA_COMPILER)
  enable_language(CUDA)
  find_package(CUDAToolkit 12.0)
endif()
if(NOT CUDAToolkit_FOUND OR NOT TARGET CUDA::cublasLt)
  set(level FATAL_ERROR)
  if(TIERCEL_CUDA STREQUAL "AUTO")
    set(level STATUS)
  endif()
  message(${level} "The CUDA module needs a working nvcc 12 or later on PATH, and cuBLAS.")
  return()
endif()
include(libraries.cmake)

if(TIERCEL_CUDA_ARCHITECTURES)
  set(architectures ${TIERCEL_CUDA_ARCHITECTURES})
elseif(SKBUILD)
  # Machine code also runs on later GPUs of its major version. Any others compile the PTX of 80.
  set(architectures 80 90-real)
  if(CUDAToolkit_VERSION VERSION_GREATER_EQUAL 12.8)
    list(APPEND architectures 100-real 120-real)
  endif()
else()
  # A developer waits for one architecture only: this machine's, if it has a GPU.
  execute_process(COMMAND nvidia-smi --query-gpu=compute_cap --format=csv,noheader
                  OUTPUT_VARIABLE capability ERROR_QUIET)
  set(architectures 90)
  if(capability MATCHES "^([89]|1[0-9])\\.([0-9])")
    set(architectures ${CMAKE_MATCH_1}${CMAKE_MATCH_2})
  endif()
endif()

# CMake learnt these only in 3.25.2.
set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)
set(CMAKE_CUDA_STANDARD 20)

# nvcc reads the project's warning flags differently.
get_directory_property(warnings COMPILE_OPTIONS)
set_directory_properties(PROPERTIES COMPILE_OPTIONS "")

include(${root}/backend/cuda/kernels/sources.cmake)
add_library(
  tiercel_cuda MODULE
  ${TIERCEL_KERNEL_SOURCES}
  ${root}/backend/cuda/cublas.cpp
  ${root}/backend/cuda/cuda_backend.cpp
  ${root}/backend/cuda/multiplier.cpp
  ${root}/backend/cuda/runtime.cpp
  ${root}/comm/nccl/collectives.cpp
  ${root}/comm/nccl/ordered_sum.cu
  cuda_device.cpp
  host_memory.cpp)
target_compile_options(tiercel_cuda PRIVATE "$<$<COMPILE_LANGUAGE:CXX>:${warnings}>"
                                            "$<$<COMPILE_LANGUAGE:CUDA>:${TIERCEL_KERNEL_NVCC_FLAGS}>")
target_include_directories(tiercel_cuda SYSTEM PRIVATE ${CUDAToolkit_INCLUDE_DIRS})
target_link_libraries(tiercel_cuda PRIVATE tiercel_cuda_logic CUDA::cublasLt ${CMAKE_DL_LIBS})
# A missing symbol should fail here, and not on the first machine that has a GPU.
target_link_options(tiercel_cuda PRIVATE LINKER:--no-undefined LINKER:--exclude-libs,ALL
                    LINKER:--as-needed)
set_target_properties(
  tiercel_cuda
  PROPERTIES CUDA_ARCHITECTURES "${architectures}"
             CXX_VISIBILITY_PRESET hidden
             CUDA_VISIBILITY_PRESET hidden
             INSTALL_RPATH "${library_folders}"
             INSTALL_RPATH_USE_LINK_PATH ON)

if(with_cudnn)
  set(graph ${root}/backend/cuda/sdpa_graph.cpp)
  target_sources(tiercel_cuda PRIVATE ${graph})
  # It only describes graphs, and optimizing it would take minutes.
  set_source_files_properties(${graph} PROPERTIES COMPILE_OPTIONS -O0
                                                  COMPILE_DEFINITIONS CUDNN_FRONTEND_SKIP_JSON_LIB)
  target_include_directories(tiercel_cuda SYSTEM PRIVATE ${CUDNN_FRONTEND_INCLUDE_DIR}
                                                         ${CUDNN_INCLUDE_DIR})
  # cuDNN opens NVRTC by name, and so finds it only if it is loaded already or in a usual place.
  target_link_libraries(
    tiercel_cuda PRIVATE ${CUDNN_LIBRARY} -Wl,--push-state,--no-as-needed ${CUDA_nvrtc_LIBRARY}
                         -Wl,--pop-state)
else()
  target_sources(tiercel_cuda PRIVATE ${root}/backend/cuda/without_cudnn.cpp)
endif()

if(with_nccl)
  target_sources(tiercel_cuda PRIVATE ${root}/comm/nccl/links.cpp)
  target_include_directories(tiercel_cuda SYSTEM PRIVATE ${NCCL_INCLUDE_DIR})
  target_link_libraries(tiercel_cuda PRIVATE ${NCCL_LIBRARY})
else()
  target_sources(tiercel_cuda PRIVATE ${root}/comm/nccl/without_nccl.cpp)
endif()

if(SKBUILD)
  install(TARGETS tiercel_cuda LIBRARY DESTINATION tiercel)
else()
  # Lets a program that links to the library in its build folder find the module.
  set_source_files_properties(
    ../cuda_loader.cpp TARGET_DIRECTORY tiercel
    PROPERTIES COMPILE_DEFINITIONS TIERCEL_CUDA_BUILD_FOLDER="${CMAKE_CURRENT_BINARY_DIR}")
endif()
