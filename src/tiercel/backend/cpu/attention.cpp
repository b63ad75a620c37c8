#include "tiercel/backend/cpu/attention.h"

#include <cmath>
#include <limits>
#include <utility>

#include "tiercel/backend/cpu/attention_tiles.h"
#include "tiercel/backend/cpu/cpu_operations.h"

namespace tiercel::cpu {
namespace {

struct Buffers {
  Buffers(Carver& carver, int64_t head_dim)
      : tile_words(head_tile_words(head_dim)),
        keys(carver.take(tile_words)),
        values(carver.take(tile_words)),
        scores(carver.take(kTile * kTile)),
        queries(carver.take(kChunkTiles * tile_words)),
        weighted(carver.take(kChunkTiles * tile_words)),
        maxima(carver.take(kChunk)),
        sums(carver.take(kChunk)) {}

  int64_t tile_words;
  float* keys;
  float* values;
  float* scores;
  float* queries;
  float* weighted;
  float* maxima;
  float* sums;
};

/// The forward pass for one head's chunk of queries.
class Chunk {
 public:
  Chunk(const Attention& operands, const AttentionTiles& tiles, const Buffers& buffers,
        int64_t head)
      : operands_(operands), tiles_(tiles), buffers_(buffers), head_(head) {}

  void run(Range row, Range queries) {
    queries_ = queries;
    count_ = ceil_div(queries.size(), kTile);
    for (int64_t index = 0; index < count_; ++index) start(index, piece(queries, kTile, index));
    const Range visible = tiles_.visible_tiles(row, queries);
    for (int64_t index = visible.begin; index < visible.end; ++index) {
      attend(piece(row, kTile, index),
             index + 1 < visible.end ? piece(row, kTile, index + 1) : Range{});
    }
    for (int64_t index = 0; index < count_; ++index) finish(slots_[index]);
  }

 private:
  struct Slot {
    QueryTile tile;
    Block queries;
    SoftmaxState state;
  };

  void start(int64_t index, Range queries) {
    const int64_t offset = index * buffers_.tile_words;
    Slot& slot = slots_[index];
    slot.tile = tiles_.query_tile(queries);
    slot.queries = tiles_.pack_right_by_dimension(tiles_.slice(operands_.q, head_, queries),
                                                  buffers_.queries + offset);
    slot.state = {.maxima = buffers_.maxima + index * kTile,
                  .sums = buffers_.sums + index * kTile,
                  .weighted = tiles_.sums_by_dimension(buffers_.weighted + offset)};
    // Finite, so that a query that sees none of a tile's keys takes no infinity from another.
    std::fill_n(slot.state.maxima, kTile, std::numeric_limits<float>::lowest());
    std::fill_n(slot.state.sums, kTile, 0.0F);
    clear(slot.state.weighted);
  }

  void attend(Range tokens, Range next_tokens) {
    const int64_t key_head = tiles_.key_head(head_);
    const Block keys =
        tiles_.pack_left_by_token(tiles_.slice(operands_.k, key_head, tokens), buffers_.keys);
    const Block values =
        tiles_.pack_left_by_dimension(tiles_.slice(operands_.v, key_head, tokens), buffers_.values);
    Upcoming upcoming;
    tiles_.expect_keys(key_head, next_tokens, upcoming);
    if (next_tokens.empty()) upcoming.add(tiles_.slice(operands_.out, head_, queries_));
    auto lines = upcoming.lines();
    for (int64_t index = 0; index < count_; ++index) {
      const Slot& slot = slots_[index];
      if (!slot.tile.sees(tokens)) continue;
      tiles_.dot(keys, slot.queries, buffers_.scores, std::exchange(lines, {}));
      kernels().softmax_tile(tiles_.score_tile(buffers_.scores, slot.tile, tokens), slot.state);
      tiles_.sum_over_keys(values, buffers_.scores, slot.state.weighted);
    }
  }

  void finish(const Slot& slot) {
    const Range queries = slot.tile.queries;
    kernels().softmax_finish(slot.state);
    tiles_.write_by_token(slot.state.weighted, buffers_.values,
                          tiles_.slice(operands_.out, head_, queries));
    float* log_sums = operands_.log_sums.row<float>(head_) + queries.begin;
    for (int64_t lane = 0; lane < queries.size(); ++lane) {
      log_sums[lane] = slot.state.maxima[lane] + std::log(slot.state.sums[lane]);
    }
  }

  const Attention& operands_;
  const AttentionTiles& tiles_;
  Buffers buffers_;
  int64_t head_;
  Range queries_;
  int64_t count_ = 0;
  std::array<Slot, kChunkTiles> slots_{};
};

}  // namespace

int64_t attention_scratch_words(int64_t head_dim) {
  Carver counter;
  const Buffers counted(counter, head_dim);
  return counter.taken_words();
}

void attention(Workers& workers, const Attention& operands) {
  workers.reserve(attention_scratch_words(operands.head_dim));
  const AttentionTiles tiles(operands, workers.arithmetic_for(operands.q.dtype));
  const int64_t sequences = tiles.rows() * tiles.heads();
  const int64_t chunks = tiles.chunks_in_row();
  workers.for_tasks(chunks * sequences, [&](int64_t task, float* scratch) {
    const Range row = tiles.row(task % sequences / tiles.heads());
    // Late chunks see the most keys, so they go first and the short ones fill the gaps.
    const Range queries = piece(row, kChunk, chunks - 1 - task / sequences);
    if (queries.empty()) return;
    Carver carver(scratch);
    Chunk(operands, tiles, {carver, operands.head_dim}, task % tiles.heads()).run(row, queries);
  });
}

}  // namespace tiercel::cpu
