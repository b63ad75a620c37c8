// Usage: onednn_ceiling SIDE [fp32|bf16 TRIES]
//
// Prints oneDNN's best flop/s on square matrices, for each dtype that it has on this CPU or for
// the one named, as one JSON object. OMP_NUM_THREADS sets the threads.

#include <fmt/format.h>
#include <omp.h>

#include <algorithm>
#include <cmath>
#include <ctime>
#include <oneapi/dnnl/dnnl.hpp>
#include <random>
#include <string>
#include <vector>

#include "tiercel/core/stopwatch.h"

namespace {

using dnnl::memory;

constexpr int kTries = 8;

/// Holds random values, because zeros draw less power and so run at a higher clock.
memory random_matrix(const memory::desc& layout, int64_t side, dnnl::stream& stream) {
  std::minstd_rand generator(side);
  std::uniform_real_distribution<float> distribution(-1, 1);
  std::vector<float> values(side * side);
  for (float& value : values) value = distribution(generator);
  memory plain({{side, side}, memory::data_type::f32, memory::format_tag::ab}, stream.get_engine(),
               values.data());
  memory matrix(layout, stream.get_engine());
  dnnl::reorder(plain, matrix).execute(stream, plain, matrix);
  stream.wait();
  return matrix;
}

double best_flops(int64_t side, memory::data_type dtype, memory::format_tag weights_layout,
                  int tries) {
  const dnnl::engine engine(dnnl::engine::kind::cpu, 0);
  dnnl::stream stream(engine);
  const memory::desc rows({side, side}, dtype, memory::format_tag::ab);
  const memory::desc weights({side, side}, dtype, weights_layout);
  constexpr bool kAllowUnsupported = true;
#if DNNL_VERSION_MAJOR >= 3
  const dnnl::matmul::primitive_desc plan(engine, rows, weights, rows, {}, kAllowUnsupported);
#else
  const dnnl::matmul::primitive_desc plan({rows, weights, rows}, engine, kAllowUnsupported);
#endif
  if (!plan || std::string_view(plan.impl_info_str()).starts_with("ref")) return 0;

  const dnnl::matmul product(plan);
  const std::unordered_map<int, memory> operands{
      {DNNL_ARG_SRC, random_matrix(rows, side, stream)},
      {DNNL_ARG_WEIGHTS, random_matrix(plan.weights_desc(), side, stream)},
      {DNNL_ARG_DST, memory(rows, engine)}};
  double best = 0;
  for (int attempt = 0; attempt < tries; ++attempt) {
    const tiercel::Stopwatch stopwatch;
    const std::clock_t start = std::clock();
    product.execute(stream, operands);
    stream.wait();
    // One thread's own clock stands still while other programs have its core.
    const double own_seconds = static_cast<double>(std::clock() - start) / CLOCKS_PER_SEC;
    const double seconds = omp_get_max_threads() == 1 ? own_seconds : stopwatch.seconds();
    best = std::max(best, 2 * std::pow(side, 3) / seconds);
  }
  return best;
}

double best_flops(int64_t side, memory::data_type dtype, int tries) {
  return std::max(best_flops(side, dtype, memory::format_tag::ab, tries),
                  best_flops(side, dtype, memory::format_tag::any, tries));
}

}  // namespace

int main(int count, char** arguments) {
  try {
    if (count != 2 && count != 4)
      throw std::invalid_argument("usage: onednn_ceiling SIDE [fp32|bf16 TRIES]");
    const int64_t side = std::stoll(arguments[1]);
    const auto rate = [&](std::string_view name, memory::data_type dtype) {
      if (count == 2) return best_flops(side, dtype, kTries);
      return name == arguments[2] ? best_flops(side, dtype, std::stoi(arguments[3])) : 0;
    };
    fmt::print("{{\"oneDNN fp32\": {}, \"oneDNN bf16\": {}}}\n",
               rate("fp32", memory::data_type::f32), rate("bf16", memory::data_type::bf16));
  } catch (const std::exception& error) {
    fmt::print(stderr, "{}\n", error.what());
    return 1;
  }
}
