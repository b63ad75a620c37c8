set_source_files_properties(check/device_check.cpp TARGET_DIRECTORY tiercel
                            PROPERTIES COMPILE_DEFINITIONS TIERCEL_VERSION="${PROJECT_VERSION}")
