#include "tiercel/backend/cuda/kernels/activations.cuh"
#include "tiercel/backend/cuda/kernels/kernel_backend.h"
#include "tiercel/backend/cuda/kernels/launch.cuh"

namespace tiercel::cuda {
namespace {

template <ActivationKind kKind>
struct Forward {
  Activation operands;
  Tensor y;

  __device__ void operator()(Spot spot) const {
    if (!is_counted(operands.row_count, spot.row)) return;
    const Floats x = load(operands.x, spot);
    Floats values = pack_of([&](int i) { return activation_at<kKind>(x[i]).value; });
    if (is_present(operands.multiplier)) values = values * load(operands.multiplier, spot);
    store(values, y, spot);
  }
};

template <ActivationKind kKind>
struct Backward {
  Activation operands;
  Tensor dy;

  __device__ void operator()(Spot spot) const {
    if (!is_counted(operands.row_count, spot.row)) return;
    const Floats x = load(operands.x, spot);
    const Floats incoming = load(dy, spot);
    Floats dx;
    Floats dmultiplier;
    TIERCEL_UNROLL
    for (int i = 0; i < kPackValues; ++i) {
      const Curve activated = activation_at<kKind>(x[i]);
      dx[i] = incoming[i] * activated.slope;
      dmultiplier[i] = incoming[i] * activated.value;
    }
    if (is_present(operands.multiplier)) {
      dx = dx * load(operands.multiplier, spot);
      store(dmultiplier, operands.multiplier, spot);
    }
    store(dx, operands.x, spot);
  }
};

/// The two factors of a clamped activation. A NaN stays one.
struct ClampedFactors {
  Curve gate;
  Curve multiplier;

  __device__ __forceinline__ ClampedFactors(Clamping clamping, float x, float m) {
    const float limit = clamping.limit;
    const float g = x > limit ? limit : x;
    const Curve share = sigmoid(clamping.slope * g, clamping.slope);
    gate = {g * share.value, x > limit ? 0 : fmaf(g, share.slope, share.value)};
    multiplier = fabsf(m) > limit ? Curve{copysignf(limit, m) + 1, 0} : Curve{m + 1, 1};
  }
};

struct ClampedForward {
  Activation operands;
  Tensor y;

  __device__ void operator()(Spot spot) const {
    if (!is_counted(operands.row_count, spot.row)) return;
    const Floats x = load(operands.x, spot);
    const Floats multiplier = load(operands.multiplier, spot);
    const Floats values = pack_of([&](int i) {
      const ClampedFactors factors(operands.clamping, x[i], multiplier[i]);
      return factors.gate.value * factors.multiplier.value;
    });
    store(values, y, spot);
  }
};

struct ClampedBackward {
  Activation operands;
  Tensor dy;

  __device__ void operator()(Spot spot) const {
    if (!is_counted(operands.row_count, spot.row)) return;
    const Floats x = load(operands.x, spot);
    const Floats multiplier = load(operands.multiplier, spot);
    const Floats incoming = load(dy, spot);
    Floats dx;
    Floats dmultiplier;
    TIERCEL_UNROLL
    for (int i = 0; i < kPackValues; ++i) {
      const ClampedFactors factors(operands.clamping, x[i], multiplier[i]);
      dx[i] = incoming[i] * factors.gate.slope * factors.multiplier.value;
      dmultiplier[i] = incoming[i] * factors.gate.value * factors.multiplier.slope;
    }
    store(dmultiplier, operands.multiplier, spot);
    store(dx, operands.x, spot);
  }
};

template <template <ActivationKind> typename Pass, typename ClampedPass>
void launch_pass(Task task, const Activation& operands, Tensor other) {
  const auto run = [&](const auto& pass) { for_packs(task, other.rows, other.cols, pass); };
  if (operands.clamping) return run(ClampedPass{operands, other});
  switch (operands.kind) {
    case ActivationKind::gelu_tanh:
      return run(Pass<ActivationKind::gelu_tanh>{operands, other});
    case ActivationKind::gelu_erf:
      return run(Pass<ActivationKind::gelu_erf>{operands, other});
    case ActivationKind::silu:
      return run(Pass<ActivationKind::silu>{operands, other});
    case ActivationKind::relu:
      return run(Pass<ActivationKind::relu>{operands, other});
    case ActivationKind::sigmoid:
      return run(Pass<ActivationKind::sigmoid>{operands, other});
    case ActivationKind::identity:
      return run(Pass<ActivationKind::identity>{operands, other});
  }
}

}  // namespace

void KernelBackend::activate(const Activation& operands, Tensor y) {
  launch_pass<Forward, ClampedForward>({"activate", stream_}, operands, y);
}

void KernelBackend::activate_backward(const Activation& operands, Tensor dy) {
  launch_pass<Backward, ClampedBackward>({"activate_backward", stream_}, operands, dy);
}

}  // namespace tiercel::cuda
