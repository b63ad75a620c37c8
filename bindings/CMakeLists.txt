find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
                OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind CONFIG REQUIRED)

nanobind_add_module(_engine NB_SUPPRESS_WARNINGS
  audit.cpp
  checkpoints.cpp
  data.cpp
  inference.cpp
  job.cpp
  limited_call.cpp
  machine.cpp
  memory.cpp
  module.cpp
  module_grid.cpp
  optimizer.cpp
  options.cpp
  outputs.cpp
  planning.cpp
  s3.cpp
  training.cpp
)
tiercel_compile_by_folder(_engine)
target_link_libraries(_engine PRIVATE tiercel)
target_compile_definitions(_engine PRIVATE TIERCEL_VERSION="${PROJECT_VERSION}")

if(SKBUILD)
  # Libraries in a user's own prefix are then found without LD_LIBRARY_PATH.
  set_target_properties(_engine PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)
  install(TARGETS _engine LIBRARY DESTINATION tiercel)
else()
  # Beside the Python sources, so that a checkout runs without being installed.
  if(NOT TIERCEL_ENGINE_FOLDER)
    set(TIERCEL_ENGINE_FOLDER ${PROJECT_SOURCE_DIR}/python/tiercel)
  endif()
  set_target_properties(_engine PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${TIERCEL_ENGINE_FOLDER})
endif()
