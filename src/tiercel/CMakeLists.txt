find_package(fmt REQUIRED)
find_package(nlohmann_json 3.9 REQUIRED)
find_package(PkgConfig REQUIRED)
find_package(Threads REQUIRED)

add_library(tiercel STATIC)
add_library(tiercel::tiercel ALIAS tiercel)
target_include_directories(tiercel PUBLIC ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(tiercel PUBLIC fmt::fmt Threads::Threads PRIVATE nlohmann_json::nlohmann_json)
if(fmt_VERSION VERSION_GREATER_EQUAL 11)
  # Keeps fmt::format in fmt/core.h, which in earlier versions is much quicker than fmt/format.h.
  target_compile_definitions(tiercel PUBLIC FMT_DEPRECATED_HEAVY_CORE)
endif()

# A folder includes only the folders before it.
set(folders core backend comm device store program schedule model optim data passes machine job plan
            checkpoint engine audit)
foreach(folder ${folders})
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS ${folder}/*.cpp)
  # These make the modules that are loaded on demand.
  list(FILTER sources EXCLUDE REGEX "/tiercel/(backend/cuda|comm/mpi|comm/nccl|device/cuda)/")
  target_sources(tiercel PRIVATE ${sources})
  if(EXISTS ${CMAKE_CURRENT_SOURCE_DIR}/${folder}/CMakeLists.txt)
    add_subdirectory(${folder})
  endif()
endforeach()
tiercel_compile_by_folder(tiercel)
