#include <nanobind/stl/array.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <utility>

#include "bindings.h"
#include "engine_call.h"
#include "tiercel/model/parts/head_layout.h"
#include "tiercel/plan/search/module_grid.h"

namespace tiercel::bindings {
namespace {

using Bounds = std::pair<int64_t, int64_t>;

Bounds bounds_of(Range range) { return {range.begin, range.end}; }

std::vector<Bounds> even_parts(int64_t count, int parts) {
  std::vector<Bounds> all;
  for (int part = 0; part < parts; ++part) all.push_back(bounds_of(even_part(count, parts, part)));
  return all;
}

/// The ranks of every group on an axis.
std::vector<std::vector<int>> groups_on(const GridShape& shape, int axis_index) {
  const Axis axis = kAxes.at(axis_index);
  std::vector<std::vector<int>> groups;
  for (Grid grid{shape}; grid.rank < grid.ranks(); ++grid.rank) {
    if (grid.index(axis) != 0) continue;
    std::vector<int>& group = groups.emplace_back();
    for (int i = 0; i < grid.size(axis); ++i) group.push_back(grid.rank + i * grid.stride(axis));
  }
  return groups;
}

/// For each of `parts` ranks its columns of the queries and of the keys, and the key head of each
/// of its query heads if some rank needs keys that another computes.
auto head_parts(int64_t heads, int64_t kv_heads, int64_t head_dim, int parts) {
  std::tuple<std::vector<Bounds>, std::vector<Bounds>, std::vector<std::vector<int64_t>>> all;
  auto& [queries, keys, attended] = all;
  for (int part = 0; part < parts; ++part) {
    const HeadLayout layout(heads, kv_heads, head_dim, {{parts, 1, 1, 1}, part});
    queries.push_back(bounds_of(layout.queries));
    keys.push_back(bounds_of(layout.projected_keys));
    std::vector<int64_t>& own = attended.emplace_back();
    for (int64_t head = 0; layout.shares_keys && head < layout.queries.size() / head_dim; ++head) {
      own.push_back(layout.used_keys.begin / head_dim +
                    (layout.group_offset + head) / layout.group_size);
    }
  }
  return all;
}

}  // namespace

void bind_module_grid(nb::module_& module) {
  module.def("even_parts", even_parts);
  module.def("groups_on", groups_on);
  module.def("head_parts", head_parts);
  module.def("batch_share", [](const GridShape& shape, int rank, int64_t rows) {
    return bounds_of(Grid{shape, rank}.batch_share(rows));
  });

  nb::enum_<LinearRole>(module, "LinearRole")
      .value("alone", LinearRole::alone)
      .value("opening", LinearRole::opening)
      .value("closing", LinearRole::closing)
      .value("whole", LinearRole::whole);
  nb::class_<LinearShapes>(module, "LinearShapes")
      .def(nb::init<LinearRole, int64_t, std::vector<int64_t>, int64_t, bool, int64_t, int64_t>());

  module.def(
      "choose_module_grid",
      [](std::vector<LinearShapes> layers, int value_bytes, Bounds batch, int ranks,
         int ranks_per_host, bool has_device, int64_t memory_bytes, std::pair<double, double> rates,
         nb::handle seconds) {
        const DType precision = value_bytes == 2 ? DType::bf16 : DType::f32;
        const ModuleJob job{std::move(layers), precision,  batch.first,
                            batch.second,      has_device, memory_bytes};
        Machine machine{
            .network = measure_module_network(
                ranks, ranks_per_host, has_device, [&](bool gathers, int size, int64_t values) {
                  return nb::cast<double>(seconds(gathers, size, values));
                })};
        (has_device ? machine.device : machine.host) = {rates.first, rates.second};
        const EngineCall call;
        return choose_module_grid(job, ranks, machine);
      },
      nb::arg("layers"), nb::arg("value_bytes"), nb::arg("batch"), nb::arg("ranks"),
      nb::arg("ranks_per_host"), nb::arg("has_device"), nb::arg("memory_bytes"), nb::arg("rates"),
      nb::arg("seconds"));
}

}  // namespace tiercel::bindings
