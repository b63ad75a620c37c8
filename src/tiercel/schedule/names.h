#pragma once

#include <array>

#include "tiercel/program/queue.h"

// What traces and plans call the values of Queue, Phase and ChunkKind.

namespace tiercel {

inline constexpr std::array<const char*, kQueueCount> kQueueNames{
    "host", "read", "write", "checkpoint", "device", "upload", "download", "X", "Y", "Z", "D"};
inline constexpr std::array kPhaseNames{"load",      "update",   "forward",
                                        "recompute", "backward", "save"};
inline constexpr std::array kKindNames{"weights", "gradients", "optimizer", "activations"};

}  // namespace tiercel
