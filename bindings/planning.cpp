#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>

#include "bindings.h"
#include "engine_call.h"
#include "options.h"
#include "tiercel/engine/forecast.h"
#include "tiercel/plan/forecast/cluster_forecast.h"

namespace tiercel::bindings {
namespace {

/// Planning has nothing else to tell.
class WarningObserver final : public Observer {
 public:
  explicit WarningObserver(nb::handle warn) : warn_(warn) {}

  void warning(const std::string& message) override {
    const nb::gil_scoped_acquire gil;
    warn_(to_python(message));
  }

 private:
  nb::handle warn_;
};

// Python has already checked a cluster's keys and values, and filled in the defaults.

template <typename Value>
Value get(nb::handle values, const char* key) {
  return nb::cast<Value>(values[key]);
}

ClusterGpu read_gpu(nb::handle gpu) {
  return {get<std::string>(gpu, "name"),
          get<int64_t>(gpu, "memory"),
          get<double>(gpu, "flops"),
          get<double>(gpu, "fp32_flops"),
          get<double>(gpu, "memory_bandwidth"),
          get<double>(gpu, "host_bandwidth")};
}

Cluster read_cluster(const nb::dict& values) {
  Cluster cluster{.name = get<std::string>(values, "name"),
                  .ranks_per_node = get<int>(values, "ranks_per_node"),
                  .memory_bytes = get<int64_t>(values, "memory"),
                  .memory_bytes_per_second = get<double>(values, "memory_bandwidth"),
                  .cpu_flops_per_second = get<double>(values, "cpu_flops"),
                  .peer_bytes_per_second = get<double>(values, "peer_bandwidth"),
                  .network_bytes_per_second = get<double>(values, "network_bandwidth"),
                  .latency_seconds = get<double>(values, "latency")};
  if (const nb::object gpu = values["gpu"]; !gpu.is_none()) cluster.gpu = read_gpu(gpu);
  for (const nb::handle group : get<nb::list>(values, "peer_groups")) {
    cluster.peer_groups[{get<int>(group, "stride"), get<int>(group, "size")}] =
        get<double>(group, "bandwidth");
  }
  for (const nb::handle path : get<nb::list>(values, "storage")) {
    cluster.paths.push_back({get<std::string>(path, "name"), get<double>(path, "read"),
                             get<double>(path, "write"), get<int64_t>(path, "size"),
                             get<std::optional<double>>(path, "shared")});
  }
  return cluster;
}

}  // namespace

void bind_planning(nb::module_& module) {
  module.def(
      "plan",
      [](const nb::dict& values, nb::handle warn, Communicator* job) {
        const auto options = read_options<TrainOptions>(values);
        WarningObserver observer(warn);
        const EngineCall call;
        const auto alone = make_single_process();
        return forecast(options, job != nullptr ? *job : *alone, observer);
      },
      nb::arg("options"), nb::arg("warn"), nb::arg("job") = nb::none());

  module.def("plan_for_cluster", [](const nb::dict& values, const nb::dict& described, int ranks) {
    const auto options = read_options<TrainOptions>(values);
    const Cluster cluster = read_cluster(described);
    const EngineCall call;
    return forecast(options, cluster, ranks);
  });
}

}  // namespace tiercel::bindings
