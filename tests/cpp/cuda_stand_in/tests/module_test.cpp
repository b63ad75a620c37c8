// What the CUDA module does about the limits and faults that only the stand-in can be told to have.

#include "cuda/mirror.h"
#include "cuda_stand_in/rules.h"
#include "cuda_stand_in/tests/fixture.h"
#include "tiercel/core/pages.h"
#include "tiercel/core/units.h"
#include "tiercel/device/cuda_loader.h"

namespace tiercel::testing {
namespace {

class Pinning : public StandIn {
 protected:
  static constexpr int64_t kBytes = 260 * kMiB;

  static int64_t total(const char* name) {
    const stand_in::Lock lock = stand_in::lock_everything();
    return stand_in::tally(name);
  }

  /// Pins three pieces, and has the GPU double a value at either side of each edge between them.
  void expect_round_trip(int64_t unpinned_bytes, int64_t pageable_copies = 0) {
    const std::unique_ptr<Device> device = open_cuda_device(gpu_, gpu_ + 1, {});
    const int64_t pinned_before = total("pinned_bytes");
    const int64_t pageable_before = total("pageable_copies");
    const Pages pages(kBytes);
    std::shared_ptr<void> pinned = device->pin(pages.span());
    EXPECT_EQ(device->unpinned_bytes(), unpinned_bytes);
    EXPECT_EQ(total("pinned_bytes") - pinned_before, kBytes - unpinned_bytes);

    const std::shared_ptr<std::byte> memory = device->allocate(8);
    const Tensor pair = Tensor::dense(memory.get(), DType::f32, 1, 2);
    for (const int64_t edge : {128 * kMiB, 256 * kMiB}) {
      const std::span host = pages.span().subspan(edge - 4, 8);
      auto* values = reinterpret_cast<float*>(host.data());
      values[0] = 3;
      values[1] = 5;
      device->upload(host, memory.get());
      finish(*device, Stream::upload);
      device->backend().add(pair, pair);
      finish(*device, Stream::compute);
      device->download(memory.get(), host);
      finish(*device, Stream::download);
      EXPECT_EQ(Values(values, values + 2), (Values{6, 10}));
    }
    EXPECT_EQ(total("pageable_copies") - pageable_before, pageable_copies);
    pinned.reset();
    EXPECT_EQ(total("pinned_bytes"), pinned_before);
    EXPECT_EQ(device->unpinned_bytes(), 0);
  }
};

TEST_F(Pinning, TakesInPiecesWhatOneCallCannot) {
  set("PIN_CALL", "200");
  expect_round_trip(0);
}

TEST_F(Pinning, LeavesTheLibrariesAPieceOfALimitAndBuffersTheRest) {
  set("PIN_TOTAL", "273");
  expect_round_trip(kBytes - 128 * kMiB);
}

TEST_F(Pinning, LeavesCopiesToTheDriverIfNothingCanBePinned) {
  set("FAULT", "pinning");
  expect_round_trip(kBytes, 4);
}

}  // namespace
}  // namespace tiercel::testing
