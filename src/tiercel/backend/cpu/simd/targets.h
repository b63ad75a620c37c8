#pragma once

// Include this before any header of Highway. Each target costs compile time, and our register tiles
// need vectors of known size. It names the targets to keep, since every release adds others.
#define HWY_DISABLED_TARGETS (~(HWY_AVX3 | HWY_AVX2 | HWY_NEON | HWY_EMU128 | HWY_SCALAR))

/// Defines `name`, which calls the `install` function of the best target that the CPU has.
#define TIERCEL_EXPORT_KERNELS(name)                                  \
  namespace tiercel::cpu {                                            \
  HWY_EXPORT(install);                                                \
  void name(Kernels& table) { HWY_DYNAMIC_DISPATCH(install)(table); } \
  }

/// Defines an operation of cpu_operations.h, which calls the function of the same name for the best
/// target that the CPU has. It takes the operation's line from operation_list.h.
#define TIERCEL_EXPORT_OPERATION(name, parameters, arguments)       \
  namespace tiercel::cpu {                                          \
  HWY_EXPORT(name);                                                 \
  void name TIERCEL_PREPEND(Workers& workers, parameters) {         \
    HWY_DYNAMIC_DISPATCH(name) TIERCEL_PREPEND(workers, arguments); \
  }                                                                 \
  }

/// Goes after the parameters of a lambda that handles vectors.
#define TIERCEL_VECTOR_LAMBDA HWY_ATTR __attribute__((always_inline))
