#pragma once

#include "tiercel/backend/cpu/blocks.h"

namespace tiercel::cpu {

/// While it lives, this thread's AMX tiles have the shape that our kernels need. Other libraries
/// of the process give them other shapes. Does nothing on a CPU without AMX.
class ConfiguredTiles {
 public:
  ConfiguredTiles();
  ~ConfiguredTiles();
  ConfiguredTiles(const ConfiguredTiles&) = delete;
  ConfiguredTiles& operator=(const ConfiguredTiles&) = delete;
};

/// Kernels::multiply for Arithmetic::bf16_tiles. Only x86-64 has it.
void multiply_on_tiles(const Product& product);

}  // namespace tiercel::cpu
