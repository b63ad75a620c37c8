#include "tiercel/machine/profile.h"

#include <fmt/format.h>
#include <sys/stat.h>

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <utility>

#include "tiercel/backend/cpu/cpu_backend.h"
#include "tiercel/comm/agreement.h"
#include "tiercel/core/host.h"
#include "tiercel/core/units.h"
#include "tiercel/machine/operation_timing.h"
#include "tiercel/machine/probes.h"
#include "tiercel/machine/simulator.h"
#include "tiercel/store/path_spec.h"

namespace tiercel {
namespace {

using Numbers = ProfileFile::Numbers;

constexpr std::string_view kTimingPrefix = "seconds ";
/// Past this, the timings of earlier jobs are forgotten.
constexpr size_t kMostEntries = 4000;
/// Less traffic than this in a step tells of latency, and not of a path's rate.
constexpr int64_t kLeastTellingBytes = 32 * kMiB;

std::string describe(const Hardware& hardware, int threads) {
  const CpuDescription cpu = describe_cpu();
  return fmt::format("{}, {}, {} ranks of {} threads, {}", cpu.model_name, cpu.instruction_set,
                     hardware.job.host_ranks().size(), threads,
                     hardware.device != nullptr ? hardware.device->description() : "no GPU");
}

/// Names the device behind a path, so that all its folders share their rates.
std::string device_of(const std::string& path) {
  const PathSpec spec = parse_path_spec(path);
  std::string device;
  if (spec.is_s3()) {
    device = spec.location.substr(0, spec.location.find('/', std::string_view("s3://").size()));
    for (const char* name : {"AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL"}) {
      const char* endpoint = std::getenv(name);  // NOLINT(concurrency-mt-unsafe)
      // Hashed, since a URL may hold a password.
      if (endpoint != nullptr) device += fmt::format(" {:x}", std::hash<std::string>()(endpoint));
    }
  } else if (struct stat folder{}; stat(spec.location.c_str(), &folder) == 0) {
    device = fmt::format("volume {:x}", folder.st_dev);
  }
  return fmt::format("{} cap {};", device, spec.bytes_per_second.value_or(0));
}

std::string timing_key(Queue queue, uint64_t signature) {
  return fmt::format("{}{} {:016x}", kTimingPrefix, queue == Queue::host ? "cpu" : "gpu",
                     signature);
}

Numbers numbers_of(const Storage& storage) {
  Numbers numbers{storage.host_seconds_per_byte, storage.sustained ? 1.0 : 0.0};
  std::vector<StorageRates> all{storage.rates};
  all.insert(all.end(), storage.paths.begin(), storage.paths.end());
  for (const auto& [read, write, mixed] : all) numbers.insert(numbers.end(), {read, write, mixed});
  return numbers;
}

void adopt(const Numbers& numbers, Storage& storage) {
  auto next = numbers.begin();
  storage.host_seconds_per_byte = *next++;
  storage.sustained = *next++ != 0;
  const auto take = [&] { return std::max(1.0, *next++); };
  storage.rates = {take(), take(), take()};
  for (StorageRates& path : storage.paths) path = {take(), take(), take()};
}

}  // namespace

Profile::Profile(const Hardware& hardware, const ProfileOptions& options)
    : hardware_(hardware),
      options_(options),
      file_(options.brief ? "" : options.folder, describe(hardware, options.threads)) {}

void Profile::keep(const ProfileFile::Entries& entries) {
  if (hardware_.job.rank() != 0 || entries.empty()) return;
  file_.update([&](ProfileFile::Entries& all) {
    if (all.size() > kMostEntries) {
      std::erase_if(all, [](const auto& entry) { return entry.first.starts_with(kTimingPrefix); });
    }
    for (const auto& [key, numbers] : entries) all[key] = numbers;
  });
}

double Profile::share_of_a_core() const {
  return usable_cores() > options_.threads ? 0 : 1.0 / options_.threads;
}

void Profile::measure_processors(DType precision, const ProbeRoom& room) {
  if (std::exchange(knows_processors_, true)) return;
  const std::string key = precision == DType::bf16 ? "processors bf16" : "processors fp32";
  const std::array rates{&machine_.host.flops_per_second, &machine_.host.memory_bytes_per_second,
                         &machine_.device.flops_per_second,
                         &machine_.device.memory_bytes_per_second,
                         &machine_.copied_bytes_per_second};
  const std::optional<Numbers> known = file_.find(key, rates.size());
  hardware_.job.exchange({});
  if (known) {
    for (size_t i = 0; i < rates.size(); ++i) *rates[i] = std::max(1.0, (*known)[i]);
    return;
  }
  machine_.host = measure_host(*make_cpu_backend({options_.threads}), precision, room.scratch);
  if (hardware_.device != nullptr) {
    measure_device(*hardware_.device, precision, room.scratch, room.device_bytes, machine_);
  }
  Numbers numbers;
  for (const double* rate : rates) numbers.push_back(*rate);
  keep({{key, numbers}});
}

void Profile::measure_groups(const ProbeRoom& room) {
  if (std::exchange(knows_groups_, true) || hardware_.job.ranks() == 1) return;
  Network& network = machine_.network;
  tiercel::measure_groups(hardware_.job, room.scratch, network);
  const double share = hardware_.device != nullptr ? 0 : share_of_a_core();
  for (auto& [group, link] : network.groups) link.host_load *= share;
  for (Link* link : {&network.within_host, &network.between_hosts}) link->host_load *= share;
  if (hardware_.device == nullptr) return;
  // Connecting GPUs takes seconds for each grid. They reach each other at least as fast as the
  // host.
  network.groups.clear();
  network.within_host = {machine_.copied_bytes_per_second, machine_.copied_bytes_per_second};
}

void Profile::measure_axes(const Grid& grid, const ProbeRoom& room) {
  Network measured;
  tiercel::measure_axes(hardware_, grid, room.scratch, room.device_bytes, measured);
  machine_.network.ranks_per_host = measured.ranks_per_host;
  for (auto [group, link] : measured.groups) {
    link.host_load *= share_of_a_core();
    machine_.network.groups[group] = link;
  }
}

void Profile::time_step(const JobShape& shape, const Batching& batching, const ProbeRoom& room) {
  if (is_brief()) return;
  PaperJob paper(shape);
  // This recipe has every kind of operation that any has.
  const Program step = paper.step({.micro_batch_rows = batching.micro_batch_rows,
                                   .group = batching.group,
                                   .keep_logits = false,
                                   .host_updates_in_four = 1});
  std::map<std::string, std::pair<Processor*, uint64_t>> kinds;
  for (const Operation& operation : step.operations()) {
    if (!computes(operation.queue)) continue;
    const uint64_t signature = signature_of(operation);
    kinds[timing_key(operation.queue, signature)] = {
        operation.queue == Queue::host ? &machine_.host : &machine_.device, signature};
  }
  for (const auto& [key, kind] : kinds) {
    if (const auto known = file_.find(key, 1))
      kind.first->timed_seconds[kind.second] = known->at(0);
  }
  hardware_.job.exchange({});
  const RowPattern rows{shape.row_length,
                        std::llround(std::ceil(shape.fill.document * shape.row_length))};
  if (time_operations(step, rows, hardware_, room.scratch, room.device_bytes, machine_)) {
    ProfileFile::Entries timed;
    for (const auto& [key, kind] : kinds) {
      const auto seconds = kind.first->timed_seconds.find(kind.second);
      if (seconds != kind.first->timed_seconds.end()) timed[key] = {seconds->second};
    }
    keep(timed);
  }
  derive_slowness(step, machine_);
}

void Profile::measure_storage(const ProbeRoom& room) {
  Communicator& job = hardware_.job;
  job.exchange({});
  refuse_together(job, [&] { tiercel::measure_storage(hardware_.store, room.scratch, machine_); });
  if (is_brief()) return;
  storage_key_ = fmt::format("storage of {} ranks: ", job.ranks());
  for (const std::string& path : options_.paths) storage_key_ += device_of(path);
  Storage& storage = machine_.storage;
  const std::optional<Numbers> known = file_.find(storage_key_, numbers_of(storage).size());
  if (known) adopt(*known, storage);
  if (!on_any_rank(job, !known)) return;
  Storage timed = storage;
  time_storage(hardware_.store, job, room.scratch, timed);
  if (known) return;
  storage = timed;
  storage.host_seconds_per_byte *= share_of_a_core();
  keep({{storage_key_, numbers_of(storage)}});
}

std::optional<Profile::Decision> Profile::settle(const std::string& key,
                                                 const std::function<Decision()>& decide) {
  if (is_brief()) return std::nullopt;
  Communicator& job = hardware_.job;
  const auto on_file = [&]() -> std::optional<Decision> {
    std::optional<Decision> decision;
    if (const auto numbers = file_.find(key, Decision().size())) {
      std::ranges::transform(*numbers, decision.emplace().begin(),
                             [](double number) { return std::llround(number); });
    }
    return from_all_ranks(job, decision).front();
  };
  if (const std::optional<Decision> known = on_file()) return known;
  const Decision decision = decide();
  const bool kept = job.rank() == 0 && file_.update([&](ProfileFile::Entries& all) {
    if (all[key].size() != decision.size()) all[key] = Numbers(decision.begin(), decision.end());
  });
  return on_any_rank(job, kept) ? on_file() : std::nullopt;
}

void Profile::learn(const Schedule& step, const ObservedStep& observed) {
  if (is_brief() || hardware_.job.rank() != 0) return;
  const Simulation expected = simulate(step, machine_);
  struct Totals {
    double alone = 0, expected = 0, observed = 0;
  };
  std::map<uint64_t, Totals> by_signature;
  const std::vector<Entry>& entries = step.queue(Queue::host);
  for (size_t i = 0; i < entries.size(); ++i) {
    const Span span = expected.spans[index_of(Queue::host)][i];
    Totals& totals = by_signature[signature_of(*entries[i].operation)];
    totals.alone = machine_.host.seconds(*entries[i].operation);
    totals.expected += span.end - span.start;
    totals.observed += observed.host_seconds[i];
  }
  ProfileFile::Entries learned;
  // By the ratio, which leaves out what transfers were expected to take from the cores.
  for (const auto& [signature, totals] : by_signature) {
    learned[timing_key(Queue::host, signature)] = {totals.alone * totals.observed /
                                                   totals.expected};
  }
  if (step.traffic_bytes(Queue::read) >= kLeastTellingBytes && !storage_key_.empty()) {
    const double factor = expected.storage_seconds() / observed.storage_seconds;
    Storage storage = machine_.storage;
    storage.sustained = true;
    storage.rates = storage.rates.scaled(factor);
    for (StorageRates& path : storage.paths) path = path.scaled(factor);
    learned[storage_key_] = numbers_of(storage);
  }
  std::erase_if(learned, [](const auto& entry) { return !std::isfinite(entry.second.back()); });
  keep(learned);
}

}  // namespace tiercel
