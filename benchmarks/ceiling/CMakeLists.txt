add_executable(onednn_ceiling main.cpp)
target_include_directories(onednn_ceiling PRIVATE ${PROJECT_SOURCE_DIR}/src)
target_include_directories(onednn_ceiling SYSTEM PRIVATE ${DNNL_INCLUDE_DIR})
find_package(fmt REQUIRED)
target_link_libraries(onednn_ceiling PRIVATE fmt::fmt ${DNNL_LIBRARY})

add_library(matmul_replay MODULE replay.cpp)
target_link_libraries(matmul_replay PRIVATE tiercel)
