# For the benchmarks' ceiling and the stand-in for cuBLAS. The library itself does not use oneDNN.
# Debian's package configuration for it demands OpenCL's headers, which we never use.
find_path(DNNL_INCLUDE_DIR oneapi/dnnl/dnnl.hpp REQUIRED)
find_library(DNNL_LIBRARY dnnl REQUIRED)
