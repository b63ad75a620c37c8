find_package(OpenMP REQUIRED COMPONENTS CXX)
find_package(hwy 1.0 REQUIRED)

target_sources(
  tiercel
  PRIVATE cpu/amx.cpp
          cpu/attention.cpp
          cpu/attention_backward.cpp
          cpu/cpu_backend.cpp
          cpu/instruction_set.cpp
          cpu/matmul.cpp
          cpu/matmul_plan.cpp
          cpu/pack_pairs.cpp
          cpu/workers.cpp
          cpu/simd/activation.cpp
          cpu/simd/adamw.cpp
          cpu/simd/elements.cpp
          cpu/simd/loss.cpp
          cpu/simd/norm.cpp
          cpu/simd/pack.cpp
          cpu/simd/product.cpp
          cpu/simd/softmax.cpp
          cuda/attention_plan.cpp
          matmul_choices.cpp
          tuning_file.cpp)
# AdamW must give the same bits on every device, so the compiler may fuse nothing on its own.
set_source_files_properties(cpu/simd/adamw.cpp TARGET_DIRECTORY tiercel
                            PROPERTIES COMPILE_OPTIONS -ffp-contract=off)
target_link_libraries(tiercel PRIVATE OpenMP::OpenMP_CXX hwy::hwy)
