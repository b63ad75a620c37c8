find_package(OpenMP REQUIRED COMPONENTS CXX)
find_package(hwy 1.0 REQUIRED)

target_sources(tiercel PRIVATE cuda/attention_plan.cpp)
# AdamW must give the same bits on every device, so the compiler may fuse nothing on its own.
set_source_files_properties(cpu/simd/adamw.cpp TARGET_DIRECTORY tiercel
                            PROPERTIES COMPILE_OPTIONS -ffp-contract=off)
target_link_libraries(tiercel PRIVATE OpenMP::OpenMP_CXX hwy::hwy)
