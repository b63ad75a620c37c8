#pragma once

#include <map>
#include <string>

#include "tiercel/model/parts/parameters.h"
#include "tiercel/model/parts/rotary.h"
#include "tiercel/model/parts/sequence_cache.h"

namespace tiercel {

/// The routers of a model, which all choose among the same number of experts.
struct RouterCount {
  int64_t layers = 0;
  int64_t experts = 0;

  /// Returns the new router's place among them.
  int64_t add(int64_t its_experts) {
    TIERCEL_ASSERT(layers == 0 || experts == its_experts);
    experts = its_experts;
    return layers++;
  }
};

/// What the blocks of one rank ask for as they are built.
struct Assembly {
  ParameterTable parameters;
  RotaryTables rotary;
  CacheLayout cache;
  std::map<std::string, size_t> shared_slots;  ///< Of the cache, by the name that they go by.
  RouterCount routers;
};

}  // namespace tiercel
