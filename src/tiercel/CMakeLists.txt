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

# A file includes only from its own folder and those before it, which scripts/check-includes checks.
# A subfolder that is not listed counts as part of its parent.
set(folders
    core
    backend
    comm
    device
    store store/file store/s3 store/tier
    program
    schedule schedule/executor
    model model/weights model/parts model/blocks model/families
    optim optim/offloaded
    data
    passes
    machine
    job
    output
    plan/search plan/budget plan plan/forecast
    checkpoint
    engine/run engine/check engine
    audit)
list(FILTER folders EXCLUDE REGEX /)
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
