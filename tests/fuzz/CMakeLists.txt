find_package(fmt REQUIRED)
find_package(nlohmann_json 3.9 REQUIRED)
find_package(PkgConfig REQUIRED)
pkg_check_modules(libraries REQUIRED IMPORTED_TARGET libcurl libxxhash)

add_compile_options(-O1 -g1 -fsanitize=fuzzer-no-link,address,undefined -fno-sanitize-recover=all
                    -D_GLIBCXX_ASSERTIONS)
add_link_options(-fsanitize=fuzzer,address,undefined)

# The parsers and what they call, without the rest of the library.
set(sources
    core/activity.cpp
    core/error.cpp
    core/file.cpp
    core/interruption.cpp
    core/json_object.cpp
    core/units.cpp
    data/batches.cpp
    data/goldfish.cpp
    data/packed_part.cpp
    data/packing.cpp
    data/selection.cpp
    data/token_file.cpp
    data/truncation.cpp
    checkpoint/manifest.cpp
    checkpoint/state_index.cpp
    model/weights/safetensors.cpp
    store/checksum.cpp
    store/lease.cpp
    store/s3/bucket.cpp
    store/s3/keyring.cpp
    store/s3/listing.cpp
    store/s3/remedy.cpp
    store/s3/request.cpp
    store/s3/scratch_prefix.cpp
    store/s3/settings.cpp
    store/text.cpp)
list(TRANSFORM sources PREPEND ${PROJECT_SOURCE_DIR}/src/tiercel/)
# A family names its blocks, which know how to write themselves into a program.
foreach(folder program model model/parts model/blocks model/families)
  file(GLOB all CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/src/tiercel/${folder}/*.cpp)
  list(APPEND sources ${all})
endforeach()
add_library(parsers STATIC ${sources})
target_include_directories(parsers PUBLIC ${PROJECT_SOURCE_DIR}/src ${PROJECT_SOURCE_DIR}/tests/cpp)
target_link_libraries(parsers PUBLIC fmt::fmt nlohmann_json::nlohmann_json PkgConfig::libraries)

foreach(target config manifest s3_replies safetensors token_file)
  add_executable(${target}_fuzzer ${target}.cpp)
  target_link_libraries(${target}_fuzzer PRIVATE parsers)
endforeach()
