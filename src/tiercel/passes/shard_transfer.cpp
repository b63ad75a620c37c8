#include "tiercel/passes/shard_transfer.h"

#include <algorithm>

#include "tiercel/optim/sharded_state.h"

namespace tiercel {
namespace {

constexpr int64_t kPieceValues = int64_t{1} << 18;

/// The values that a rank owns, without the padding.
Range real_values(const Parameter& parameter, const Grid& grid) {
  return Sharding(parameter, grid).owned.intersect({0, parameter.size()});
}

template <typename Visitor>
void for_each_piece(Range values, Visitor visitor) {
  for (int64_t first = values.begin; first < values.end; first += kPieceValues) {
    visitor(values.intersect({first, first + kPieceValues}));
  }
}

}  // namespace

void read_shard(WeightSource& source, const Parameter& layout, const Grid& grid,
                std::span<float> master) {
  for (const TensorBlock& block : layout.blocks_in(real_values(layout, grid))) {
    const int64_t count = block.rows.size() * block.cols.size();
    source.read(block, master.first(count));
    master = master.subspan(count);
  }
  std::ranges::fill(master, 0.0F);
}

ShardCollector::ShardCollector(const Decoder& decoder, Communicator& job, ModelWriter* writer)
    : grid_(decoder.grid()), job_(job), writer_(writer), layouts_{decoder.parameters()} {
  if (writer == nullptr || grid_.ranks() == 1) return;
  piece_.resize(kPieceValues);
  const Axis first_alike = keeps_experts_in_place(decoder.config(), grid_) ? Axis::d : Axis::z;
  for (int rank = 1; rank < grid_.stride(first_alike); ++rank) {
    layouts_.push_back(Decoder(decoder.config(), {grid_.shape, rank}).parameters());
  }
}

void ShardCollector::collect(ParameterId parameter, std::span<const float> master) {
  const Range own = real_values(layouts_.front()[parameter], grid_);
  if (writer_ == nullptr) {
    for_each_piece(own, [&](Range piece) {
      job_.send(0, std::as_bytes(master.subspan(piece.begin - own.begin, piece.size())));
    });
    return;
  }
  write(layouts_.front()[parameter], own, master);
  for (int rank = 1; rank < grid_.ranks(); ++rank) {
    const Parameter& layout = layouts_[rank % layouts_.size()][parameter];
    for_each_piece(real_values(layout, {grid_.shape, rank}), [&](Range piece) {
      job_.receive(rank, std::as_writable_bytes(std::span(piece_).first(piece.size())));
      write(layout, piece, piece_);
    });
  }
}

void ShardCollector::write(const Parameter& parameter, Range values,
                           std::span<const float> master) {
  if (failure_) return;
  try {
    for (const TensorBlock& block : parameter.blocks_in(values)) {
      const int64_t count = block.rows.size() * block.cols.size();
      writer_->write(block, master.first(count));
      master = master.subspan(count);
    }
  } catch (const RunError&) {
    failure_ = std::current_exception();
  }
}

}  // namespace tiercel
