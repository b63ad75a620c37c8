add_subdirectory(layers)

target_sources(
  tiercel
  PRIVATE config.cpp
          families.cpp
          json_object.cpp
          lora.cpp
          rope.cpp
          tensors.cpp
          weights/adapted_weights.cpp
          weights/adapter_config.cpp
          weights/block_stream.cpp
          weights/centring.cpp
          weights/conversion.cpp
          weights/exported_config.cpp
          weights/layout.cpp
          weights/merge_rounding.cpp
          weights/model_writer.cpp
          weights/random_weights.cpp
          weights/safetensors.cpp
          weights/save_journal.cpp
          weights/staging_folder.cpp
          weights/stored_adapter.cpp
          weights/stored_weights.cpp)

# At -O2, GCC vectorizes only loops of a known length.
set_source_files_properties(weights/adapted_weights.cpp weights/conversion.cpp
                            TARGET_DIRECTORY tiercel PROPERTIES COMPILE_OPTIONS -O3)
