#pragma once

#include "tiercel/model/parts/key_value_cache.h"
#include "tiercel/model/parts/parameters.h"
#include "tiercel/model/parts/rotary.h"

namespace tiercel {

/// What the blocks of one rank ask for as they are built.
struct Assembly {
  ParameterTable parameters;
  RotaryTables rotary;
  CacheLayout cache;
};

}  // namespace tiercel
