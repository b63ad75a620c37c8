#pragma once

#include <vector>

#include "tiercel/model/blocks/decoder.h"

// The load-balancing loss of Switch Transformers (Fedus, Zoph and Shazeer, 2022), as `transformers`
// defines it. With n the real tokens of a step times its routers, it is
//
//     experts · Σ (times that an expert is among the top k / n) · (its summed probability / n)
//
// The first factor, the expert's load, has no gradient. But it covers the whole step, so no
// backward pass can start before every token of the step has been routed.

namespace tiercel {

/// What the routers of a step exchange with its caller.
struct RouterPorts {
  float balance = 0;  ///< As in RoutingGradients.
  /// For each expert. A step of several groups reads them, once the census has counted them.
  std::vector<float> loads;
  /// For each router, the sums of its tokens' tallies over all ranks and groups.
  std::vector<float> tallies;
};

/// Before the forward pass: makes the routers count. It does nothing in a model that has none, like
/// the next three.
void start_tallies(Pass& pass, const RouterCount& routers);
/// After the forward pass: sums the tallies over the ranks.
void sum_tallies(const Pass& pass);
/// Then a row with the load of each expert in this program's tokens.
Value loads_of_tallies(const Pass& pass);
/// Hands the summed tallies to `ports`.
void report_tallies(const Pass& pass, RouterPorts& ports);

/// Gives the backward pass the loads of the whole step.
void apply_router_loss(Pass& pass, RouterPorts& ports);

}  // namespace tiercel
