#include "cuda_kernels/emulator.h"
#include "tiercel/core/dtype.h"

// The layouts are those of the PTX manual, for ldmatrix and for mma.m16n8k16. It calls lane / 4 the
// group, and lane % 4 the thread in the group.

namespace tiercel::emulator {
namespace {

using Lanes = std::array<void*, kLanes>;

template <typename Operands>
Operands& of_lane(const Lanes& lanes, int lane) {
  return *static_cast<Operands*>(lanes[lane]);
}

struct Shuffle {
  uint64_t given;
  int source;
  uint64_t taken = 0;
};

void run_shuffle(const Lanes& lanes) {
  for (int lane = 0; lane < kLanes; ++lane) {
    auto& own = of_lane<Shuffle>(lanes, lane);
    own.taken = of_lane<Shuffle>(lanes, own.source % kLanes).given;
  }
}

struct Match {
  uint64_t given;
  uint32_t lanes = 0;
};

void run_match(const Lanes& lanes) {
  for (int lane = 0; lane < kLanes; ++lane) {
    auto& own = of_lane<Match>(lanes, lane);
    for (int other = 0; other < kLanes; ++other) {
      if (of_lane<Match>(lanes, other).given == own.given) own.lanes |= 1U << other;
    }
  }
}

struct MatrixLoad {
  uint32_t* pairs;
  const uint16_t* row;
};

template <bool kTranspose>
void run_matrix_load(const Lanes& lanes) {
  for (int matrix = 0; matrix < 4; ++matrix) {
    const auto at = [&](int row, int col) -> uint32_t {
      return of_lane<MatrixLoad>(lanes, 8 * matrix + (kTranspose ? col : row))
          .row[kTranspose ? row : col];
    };
    for (int lane = 0; lane < kLanes; ++lane) {
      of_lane<MatrixLoad>(lanes, lane).pairs[matrix] =
          at(lane / 4, lane % 4 * 2) | at(lane / 4, lane % 4 * 2 + 1) << 16;
    }
  }
}

struct Product {
  float* c;
  const uint32_t* a;
  uint32_t b[2];
};

float element(const uint32_t* pairs, int index) {
  return to_float({static_cast<uint16_t>(pairs[index / 2] >> (index % 2 * 16))});
}

void run_product(const Lanes& lanes) {
  float a[16][16];
  float b[16][8];
  for (int lane = 0; lane < kLanes; ++lane) {
    const auto& own = of_lane<Product>(lanes, lane);
    const int group = lane / 4;
    const int pair = lane % 4 * 2;
    for (int i = 0; i < 8; ++i)
      a[group + i / 2 % 2 * 8][pair + i % 2 + i / 4 * 8] = element(own.a, i);
    for (int i = 0; i < 4; ++i) b[pair + i % 2 + i / 2 * 8][group] = element(own.b, i);
  }
  float c[16][8] = {};
  for (int row = 0; row < 16; ++row) {
    for (int inner = 0; inner < 16; ++inner) {
      for (int col = 0; col < 8; ++col) c[row][col] += a[row][inner] * b[inner][col];
    }
  }
  for (int lane = 0; lane < kLanes; ++lane) {
    for (int i = 0; i < 4; ++i) {
      of_lane<Product>(lanes, lane).c[i] += c[lane / 4 + i / 2 * 8][lane % 4 * 2 + i % 2];
    }
  }
}

}  // namespace

uint64_t shuffle(uint64_t value, int source) {
  Shuffle operands{value, source};
  run_in_warp(run_shuffle, &operands);
  return operands.taken;
}

uint32_t lanes_with(uint64_t value) {
  Match operands{value};
  run_in_warp(run_match, &operands);
  return operands.lanes;
}

void load_matrices(uint32_t (&pairs)[4], const void* row, bool transpose) {
  check_shared_piece(row);
  MatrixLoad operands{pairs, static_cast<const uint16_t*>(row)};
  run_in_warp(transpose ? run_matrix_load<true> : run_matrix_load<false>, &operands);
}

void multiply_matrices(float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  Product operands{c, a, {b0, b1}};
  run_in_warp(run_product, &operands);
}

}  // namespace tiercel::emulator
