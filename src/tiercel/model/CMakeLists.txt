# At -O2, GCC vectorizes only loops of a known length.
set_source_files_properties(weights/adapted_weights.cpp weights/conversion.cpp
                            TARGET_DIRECTORY tiercel PROPERTIES COMPILE_OPTIONS -O3)
