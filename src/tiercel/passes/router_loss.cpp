#include "tiercel/passes/router_loss.h"

#include <algorithm>

#include "tiercel/model/parts/elementwise.h"

namespace tiercel {

void start_tallies(Pass& pass, const RouterCount& routers) {
  if (routers.layers == 0) return;
  Program& program = pass.program;
  const Value tallies = program.temporary(DType::f32, routers.layers, kTallies * routers.experts);
  program.only_in(Turn::first, [&] { program.zero(tallies); });
  program.carry(tallies, ChunkKind::gradients);
  pass.routers.tallies = tallies;
}

void sum_tallies(const Pass& pass) {
  if (!pass.routers.tallies) return;
  pass.program.only_in(Turn::last, [&] {
    for (const Axis axis : {Axis::z, Axis::d}) {
      pass.program.all_reduce("sum tallies", axis, pass.routers.tallies);
    }
  });
}

Value loads_of_tallies(const Pass& pass) {
  const Value tallies = pass.routers.tallies;
  const int64_t experts = tallies.cols / kTallies;
  const Value loads = pass.program.temporary(DType::f32, 1, experts);
  pass.program.zero(loads);
  add_column_sums(pass.program, "expert loads",
                  tallies.slice_cols(Range{kTallyLargest, kTallyLargest + 1}.scaled(experts)),
                  loads);
  return loads;
}

void report_tallies(const Pass& pass, RouterPorts& ports) {
  if (!pass.routers.tallies) return;
  pass.program.only_in(Turn::last, [&] {
    pass.program.compute_on(
        Queue::host, {"report tallies"},
        [&ports](Backend& /*backend*/, Tensor tallies) {
          const std::span values = tallies.values<float>();
          ports.tallies.assign(values.begin(), values.end());
        },
        in(pass.routers.tallies));
  });
}

void apply_router_loss(Pass& pass, RouterPorts& ports) {
  Program& program = pass.program;
  if (program.groups() == 1) {
    pass.routers.loads = loads_of_tallies(pass);
    return;
  }
  pass.routers.loads = program.temporary(DType::f32, 1, pass.routers.tallies.cols / kTallies);
  program.compute_on(
      Queue::host, {"read loads"},
      [&ports](Backend& /*backend*/, Tensor loads) {
        std::ranges::copy(ports.loads, loads.row<float>(0));
      },
      out(pass.routers.loads));
}

}  // namespace tiercel
