# Finds cuDNN, its front end and NCCL: in the system, in the toolkit, or in the wheels that
# PyTorch brings. CMAKE_PREFIX_PATH adds other places.

set(python_folders "")
if(Python_EXECUTABLE)
  # An isolated build hides the target environment from sys.path, but not from sysconfig.
  execute_process(
    COMMAND ${Python_EXECUTABLE} -c
            "import sys, sysconfig; print(*sys.path[1:], sysconfig.get_path('purelib'), sep=';')"
    OUTPUT_VARIABLE python_folders OUTPUT_STRIP_TRAILING_WHITESPACE)
endif()

# Sets `result` to the number that a header gives a macro, or to 0.
function(read_macro result header macro)
  set(line "")
  if(EXISTS ${header})
    file(STRINGS ${header} line REGEX "^#define ${macro} +[0-9]+$")
  endif()
  string(REGEX MATCH "[0-9]+$" number "0 0${line}")
  set(${result} ${number} PARENT_SCOPE)
endfunction()

# Sets <NAME>_INCLUDE_DIR, <NAME>_LIBRARY, and <NAME>_FOUND if the version in `version_header` is
# `major`.`oldest_minor` or later. A wheel has only the versioned file name.
function(find_nvidia_library name major oldest_minor version_header)
  string(TOUPPER ${name} prefix)
  set(candidates ${CUDAToolkit_BIN_DIR}/..)
  foreach(folder ${python_folders})
    file(GLOB wheel ${folder}/nvidia_${name}_cu${CUDAToolkit_VERSION_MAJOR}-*.dist-info)
    if(wheel)
      list(APPEND candidates ${folder}/nvidia/${name})
    endif()
  endforeach()
  # An old copy must not hide a recent one.
  set(roots "")
  foreach(root ${candidates})
    read_macro(minor ${root}/include/${version_header} ${prefix}_MINOR)
    if(minor GREATER_EQUAL oldest_minor)
      list(APPEND roots ${root})
    endif()
  endforeach()
  find_path(${prefix}_INCLUDE_DIR ${name}.h HINTS ${roots} PATH_SUFFIXES include)
  find_library(${prefix}_LIBRARY lib${name}.so.${major} HINTS ${roots} PATH_SUFFIXES lib lib64)

  read_macro(minor ${${prefix}_INCLUDE_DIR}/${version_header} ${prefix}_MINOR)
  if(${prefix}_LIBRARY AND minor GREATER_EQUAL oldest_minor)
    set(${prefix}_FOUND ON PARENT_SCOPE)
    return()
  endif()
  if(minor GREATER 0 AND minor LESS oldest_minor)
    message(WARNING "The ${name} in ${${prefix}_INCLUDE_DIR} is older than ${major}.${oldest_minor}.")
  endif()
  # The next run looks again, since a later version may have come.
  unset(${prefix}_INCLUDE_DIR CACHE)
  unset(${prefix}_LIBRARY CACHE)
endfunction()

set(wheel_suffix cu${CUDAToolkit_VERSION_MAJOR})

# Before 9.18, attention on an H100 gives other bits when it is recomputed.
find_nvidia_library(cudnn 9 18 cudnn_version.h)
find_path(CUDNN_FRONTEND_INCLUDE_DIR cudnn_frontend.h HINTS ${python_folders} PATH_SUFFIXES include)
read_macro(frontend_minor ${CUDNN_FRONTEND_INCLUDE_DIR}/cudnn_frontend_version.h
           CUDNN_FRONTEND_MINOR_VERSION)
if(CUDNN_FOUND AND frontend_minor GREATER_EQUAL 18 AND TARGET CUDA::nvrtc)
  set(with_cudnn ON)
else()
  message(WARNING "Without cuDNN 9.18 or later, nvidia-cudnn-frontend 1.18 and the toolkit's NVRTC, "
                  "attention on a GPU is slower. To get cuDNN, run this and build again:\n"
                  "  pip install 'nvidia-cudnn-${wheel_suffix}>=9.18,<10'")
endif()

find_nvidia_library(nccl 2 18 nccl.h)
if(NCCL_FOUND)
  set(with_nccl ON)
else()
  message(WARNING "Without NCCL 2.18 or later, Tiercel trains on one GPU only. To get it, run this "
                  "and build again:\n  pip install 'nvidia-nccl-${wheel_suffix}>=2.18,<3'")
endif()

# Where the installed module looks for the libraries: where they are now, and then in NVIDIA's
# wheels beside the Python package, which the `cuda` extra installs. The toolkit comes after cuDNN
# and NCCL, since it may hold older copies of them.
set(library_folders "")
foreach(library ${CUDNN_LIBRARY} ${NCCL_LIBRARY} ${CUDA_cublasLt_LIBRARY} ${CUDA_nvrtc_LIBRARY})
  cmake_path(GET library PARENT_PATH folder)
  if(folder AND NOT folder IN_LIST CMAKE_CXX_IMPLICIT_LINK_DIRECTORIES)
    list(APPEND library_folders ${folder})
  endif()
endforeach()
list(REMOVE_DUPLICATES library_folders)
if(SKBUILD)
  set(wheels ${wheel_suffix} cudnn nccl)
  if(CUDAToolkit_VERSION_MAJOR EQUAL 12) # Its wheels have a folder each.
    set(wheels cublas cuda_nvrtc cudnn nccl)
  endif()
  foreach(wheel ${wheels})
    list(APPEND library_folders $ORIGIN/../nvidia/${wheel}/lib)
  endforeach()
endif()
