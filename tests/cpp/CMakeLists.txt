find_package(GTest REQUIRED)
find_package(nlohmann_json REQUIRED)

add_library(test_support STATIC support/simulated_device.cpp support/thread_job.cpp
                                support/watched_thread_job.cpp)
target_include_directories(test_support PUBLIC ${CMAKE_CURRENT_SOURCE_DIR})
target_compile_options(test_support PRIVATE -O1)
target_link_libraries(test_support PUBLIC tiercel)
tiercel_compile_by_folder(test_support)

add_library(sanitizer_defaults OBJECT support/sanitizer_defaults.cpp)

# Tests with the label `numeric` run again under AVX2. The suites of the kernels have it whole. Of
# the others, all have it that set a tolerance, and some that want the same bits at other addresses.
string(JOIN : numeric_engine SameBits.WhereverChunksLive SameBits.OfAdapters Grid.* Groups.*
       Inference.* HeldOut.LeavesAGridsBitsAlone OperationCheck.PassesOnADeviceThatIsRight)
string(JOIN : numeric_checkpoint Resume.*SameBits Resume.*ToRounding Resume.SmallMoments*)

# One program for each folder of the library: tests/cpp/store becomes store_tests.
set(library ${PROJECT_SOURCE_DIR}/src/tiercel)
file(GLOB folders RELATIVE ${library} ${library}/*)
foreach(folder ${folders})
  file(GLOB sources CONFIGURE_DEPENDS ${folder}/*.cpp)
  if(sources)
    add_executable(${folder}_tests ${sources})
    target_include_directories(${folder}_tests PRIVATE ${CMAKE_CURRENT_SOURCE_DIR})
    target_compile_options(${folder}_tests PRIVATE -O1)
    target_link_libraries(${folder}_tests PRIVATE tiercel GTest::gtest_main sanitizer_defaults
                                                  nlohmann_json::nlohmann_json)
    # The emulator of CUDA kernels links single objects of the back end's tests.
    if(NOT folder STREQUAL backend)
      tiercel_compile_by_folder(${folder}_tests)
    endif()
    add_test(NAME ${folder} COMMAND ${folder}_tests --gtest_filter=-${numeric_${folder}})
    if(numeric_${folder})
      add_test(NAME ${folder}_numeric COMMAND ${folder}_tests --gtest_filter=${numeric_${folder}})
      set_tests_properties(${folder}_numeric PROPERTIES LABELS numeric COST 100)
    endif()
  endif()
endforeach()
foreach(folder comm schedule machine checkpoint engine)
  target_link_libraries(${folder}_tests PRIVATE test_support)
endforeach()
# The longest start first.
set_tests_properties(checkpoint engine PROPERTIES COST 100)
set_tests_properties(backend optim PROPERTIES LABELS numeric)
set_tests_properties(store PROPERTIES RESOURCE_LOCK s3_server)

if(TARGET tiercel_mpi)
  add_subdirectory(comm/ranks)
endif()

add_subdirectory(cuda)

# NVIDIA's libraries do not run under the sanitizers.
if(TARGET tiercel_cuda AND NOT CMAKE_CXX_FLAGS MATCHES "sanitize")
  add_subdirectory(cuda_module)
endif()

# It replaces system calls, as the sanitizers do.
if(NOT CMAKE_CXX_FLAGS MATCHES "sanitize")
  add_subdirectory(faults)
endif()

# A program needs the sanitizers' flags to load a library that has them.
if(NOT CMAKE_CXX_FLAGS MATCHES "sanitize")
  add_subdirectory(package)
endif()

# The emulator runs under AddressSanitizer, which cannot be combined with ThreadSanitizer.
if(NOT CMAKE_CXX_FLAGS MATCHES "sanitize=thread")
  add_subdirectory(cuda_kernels)
endif()

# It takes the CUDA module's objects, and fixed addresses that the sanitizers reserve.
if(TARGET tiercel_cuda AND NOT CMAKE_CXX_FLAGS MATCHES "sanitize")
  add_subdirectory(cuda_stand_in)
endif()
