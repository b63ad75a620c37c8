#include <functional>
#include <utility>

#include "tiercel/backend/cpu/attention.h"
#include "tiercel/backend/cpu/attention_tiles.h"
#include "tiercel/backend/cpu/cpu_operations.h"

// No two threads add to the same sums. In one pass, a task makes all three gradients for a row and
// a key head, with five products a tile. Where such tasks would leave threads idle, several share
// one, each with its own dk and dv. If that does not come out even, or a row's dk and dv are too
// large to hold, chunks of keys and of queries are separate tasks, with seven products.

namespace tiercel::cpu {
namespace {

/// The tiles of keys whose gradients a thread can hold.
int64_t held_key_tiles(int64_t head_dim, int64_t row_length) {
  constexpr int64_t kMostWords = 512 * 1024;
  const int64_t row_tiles = ceil_div(row_length, kTile);
  const bool fits = row_tiles * head_tile_words(head_dim) <= kMostWords;
  return fits ? row_tiles : std::min(row_tiles, kChunkTiles);
}

struct BackwardBuffers {
  BackwardBuffers(Carver& carver, int64_t head_dim, int64_t row_length)
      : tile_words(head_tile_words(head_dim)),
        keys(carver.take(3 * tile_words)),
        scores(carver.take(3 * kTile * kTile)),
        queries(carver.take(kChunkTiles * 5 * tile_words)),
        key_gradients(carver.take(held_key_tiles(head_dim, row_length) * 2 * tile_words)) {}

  float* dk(int64_t key_tile) const { return key_gradients + 2 * key_tile * tile_words; }
  float* dv(int64_t key_tile) const { return dk(key_tile) + tile_words; }

  int64_t tile_words;
  float* keys;
  float* scores;
  float* queries;
  float* key_gradients;
};

struct Task {
  int64_t key_head = 0;
  Range heads;
  Range keys;
  Range queries;
  bool makes_dq = false;
  bool makes_dk_dv = false;
};

class Pass {
 public:
  Pass(const Attention& operands, const AttentionGradients& gradients, const AttentionTiles& tiles,
       const BackwardBuffers& buffers, const Task& task)
      : operands_(operands), gradients_(gradients), tiles_(tiles), buffers_(buffers), task_(task) {}

  void run() {
    run_share(0, 1);
    for (int64_t index = 0; index < key_tiles(); ++index) write_key_gradients(index);
  }

  /// Leaves dk and dv in the buffers. Chunks of queries are dealt back and forth from the
  /// longest, which evens the shares out.
  void run_share(int64_t share, int64_t shares) {
    std::fill(buffers_.dk(0), buffers_.dk(key_tiles()), 0.0F);
    int64_t dealt = 0;
    for (int64_t chunk = ceil_div(task_.queries.size(), kChunk) - 1; chunk >= 0; --chunk) {
      for (int64_t head = task_.heads.begin; head < task_.heads.end; ++head) {
        const int64_t seat = dealt++ % (2 * shares);
        if (std::min(seat, 2 * shares - 1 - seat) != share) continue;
        run_chunk(head, piece(task_.queries, kChunk, chunk));
      }
    }
  }

  void add_key_gradients(int64_t index, const BackwardBuffers& other) const {
    std::transform(buffers_.dk(index), buffers_.dk(index + 1), other.dk(index), buffers_.dk(index),
                   std::plus());
  }

  void write_key_gradients(int64_t index) const {
    write_key_gradient(dk(index), index, gradients_.dk);
    write_key_gradient(dv(index), index, gradients_.dv);
  }

  int64_t key_tiles() const { return task_.makes_dk_dv ? ceil_div(task_.keys.size(), kTile) : 0; }

 private:
  struct Slot {
    QueryTile tile;
    Block q_by_dimension;
    Block dout_by_dimension;
    Block q_by_token;
    Block dout_by_token;
    Block dq;
    std::array<float, kTile> log_sums;
    std::array<float, kTile> deltas;
  };

  float* tile_at(float* buffer, int64_t index) const {
    return buffer + index * buffers_.tile_words;
  }
  Block dk(int64_t index) const { return tiles_.sums_by_token(buffers_.dk(index)); }
  Block dv(int64_t index) const { return tiles_.sums_by_token(buffers_.dv(index)); }

  void write_key_gradient(const Block& sums, int64_t index, Tensor gradient) const {
    const Tensor target = tiles_.slice(gradient, task_.key_head, piece(task_.keys, kTile, index));
    kernels().write_sum(sums.corner(target.rows, target.cols), {}, {}, target);
  }

  void run_chunk(int64_t head, Range queries) {
    const Range visible = tiles_.visible_tiles(task_.keys, queries);
    if (visible.empty()) return;
    count_ = ceil_div(queries.size(), kTile);
    for (int64_t index = 0; index < count_; ++index) {
      start(index, head, piece(queries, kTile, index));
    }
    for (int64_t index = visible.begin; index < visible.end; ++index) attend(index);
    for (int64_t index = 0; index < count_ && task_.makes_dq; ++index) {
      const Slot& slot = slots_[index];
      tiles_.write_by_token(slot.dq, buffers_.keys,
                            tiles_.slice(gradients_.dq, head, slot.tile.queries));
    }
  }

  /// Lanes past the last query have a dout of zero, so they add nothing to any gradient.
  void start(int64_t index, int64_t head, Range queries) {
    const Tensor q = tiles_.slice(operands_.q, head, queries);
    const Tensor dout = tiles_.slice(gradients_.dout, head, queries);
    float* buffer = tile_at(buffers_.queries, 5 * index);
    Slot& slot = slots_[index];
    slot = {.tile = tiles_.query_tile(queries),
            .q_by_dimension = tiles_.pack_right_by_dimension(q, buffer),
            .dout_by_dimension = tiles_.pack_right_by_dimension(dout, tile_at(buffer, 1))};
    if (task_.makes_dk_dv) {
      slot.q_by_token = tiles_.pack_right_by_token(q, tile_at(buffer, 2));
      slot.dout_by_token = tiles_.pack_right_by_token(dout, tile_at(buffer, 3));
    }
    slot.dq = tiles_.sums_by_dimension(tile_at(buffer, 4));
    clear(slot.dq);
    std::copy_n(operands_.log_sums.row<float>(head) + queries.begin, queries.size(),
                slot.log_sums.begin());
    kernels().row_dots(tiles_.slice(operands_.out, head, queries), dout, slot.deltas.data());
  }

  ScoreGradients score_buffers(const Slot& slot) const {
    constexpr int64_t kWords = kTile * kTile;
    float* gradients = buffers_.scores + kWords;
    float* paired = gradients + kWords;
    return {.log_sums = slot.log_sums.data(),
            .deltas = slot.deltas.data(),
            .gradients = gradients,
            .left_probabilities = tiles_.pairs() ? paired : buffers_.scores,
            .left_gradients = tiles_.pairs() ? paired + kWords / 2 : gradients};
  }

  void attend(int64_t key_tile) {
    const Range tokens = piece(task_.keys, kTile, key_tile);
    const Tensor k = tiles_.slice(operands_.k, task_.key_head, tokens);
    const Tensor v = tiles_.slice(operands_.v, task_.key_head, tokens);
    const Block keys = tiles_.pack_left_by_token(k, buffers_.keys);
    const Block values = tiles_.pack_left_by_token(v, tile_at(buffers_.keys, 1));
    const Block keys_by_dimension =
        task_.makes_dq ? tiles_.pack_left_by_dimension(k, tile_at(buffers_.keys, 2)) : Block{};
    Upcoming upcoming;
    tiles_.expect_keys(task_.key_head, piece(task_.keys, kTile, key_tile + 1), upcoming);
    auto lines = upcoming.lines();
    for (int64_t index = 0; index < count_; ++index) {
      const Slot& slot = slots_[index];
      if (!slot.tile.sees(tokens)) continue;
      const ScoreGradients scores = score_buffers(slot);
      tiles_.dot(keys, slot.q_by_dimension, buffers_.scores, std::exchange(lines, {}));
      tiles_.dot(values, slot.dout_by_dimension, scores.gradients);
      kernels().softmax_tile_backward(tiles_.score_tile(buffers_.scores, slot.tile, tokens),
                                      scores);
      if (task_.makes_dq) tiles_.sum_over_keys(keys_by_dimension, scores.gradients, slot.dq);
      if (!task_.makes_dk_dv) continue;
      tiles_.sum_over_queries(scores.left_gradients, slot.q_by_token, dk(key_tile));
      tiles_.sum_over_queries(scores.left_probabilities, slot.dout_by_token, dv(key_tile));
    }
  }

  const Attention& operands_;
  const AttentionGradients& gradients_;
  const AttentionTiles& tiles_;
  BackwardBuffers buffers_;
  Task task_;
  int64_t count_ = 0;
  std::array<Slot, kChunkTiles> slots_{};
};

Task whole_row_task(const AttentionTiles& tiles, int64_t index) {
  const Range row = tiles.row(index / tiles.key_heads());
  const int64_t key_head = index % tiles.key_heads();
  return {key_head, tiles.heads_of(key_head), row, row, true, true};
}

/// Stands in for the whole-row tasks in `split`: first all tasks for keys, then all for queries,
/// each from the longest to the shortest.
Task chunk_task(const AttentionTiles& tiles, Range split, int64_t group_size, int64_t index) {
  const int64_t chunks = tiles.chunks_in_row();
  if (index < chunks * split.size()) {
    Task task = whole_row_task(tiles, split.begin + index % split.size());
    task.keys = piece(task.keys, kChunk, index / split.size());
    task.queries.begin = task.keys.begin;
    task.makes_dq = false;
    return task;
  }
  index -= chunks * split.size();
  const int64_t sequences = split.size() * group_size;
  Task task = whole_row_task(tiles, split.begin + index % sequences / group_size);
  task.heads = piece(task.heads, 1, index % group_size);
  task.queries = piece(task.queries, kChunk, chunks - 1 - index / sequences);
  task.makes_dk_dv = false;
  return task;
}

/// The whole-row tasks that no one thread does.
struct Split {
  Range tasks;
  /// How many threads share each, or 0 if they are done in chunks.
  int64_t shares = 0;
};

Split split_of(int64_t tasks, int64_t threads, int64_t chunks_each, bool holds_row) {
  if (!holds_row) return {{0, tasks}};
  const int64_t last_round = tasks % threads;
  if (last_round == 0 || 7 * last_round >= 5 * threads) return {{tasks, tasks}};
  const int64_t shares = std::min(threads / last_round, chunks_each / 2);
  return {{tasks - last_round, tasks}, 7 * last_round * shares > 5 * threads ? shares : 0};
}

BackwardBuffers buffers_in(float* scratch, const Attention& operands) {
  Carver carver(scratch);
  return {carver, operands.head_dim, operands.row_length};
}

void run_shared(const Workers& workers, const Attention& operands,
                const AttentionGradients& gradients, const AttentionTiles& tiles, Split split) {
  const auto buffers_of = [&](int64_t task, int64_t share) {
    return buffers_in(workers.scratch(task * split.shares + share), operands);
  };
  const auto pass_of = [&](int64_t task, int64_t share) {
    return Pass(operands, gradients, tiles, buffers_of(task, share),
                whole_row_task(tiles, split.tasks.begin + task));
  };
  const int64_t count = split.tasks.size();
  workers.for_tasks(count * split.shares, [&](int64_t index, float* /*scratch*/) {
    const int64_t share = index % split.shares;
    pass_of(index / split.shares, share).run_share(share, split.shares);
  });
  const int64_t row_tiles = ceil_div(operands.row_length, kTile);
  workers.for_tasks(count * row_tiles, [&](int64_t index, float* /*scratch*/) {
    const int64_t task = index / row_tiles;
    const int64_t tile = index % row_tiles;
    const Pass first = pass_of(task, 0);
    if (tile >= first.key_tiles()) return;
    for (int64_t share = 1; share < split.shares; ++share) {
      first.add_key_gradients(tile, buffers_of(task, share));
    }
    first.write_key_gradients(tile);
  });
}

}  // namespace

int64_t attention_backward_scratch_words(int64_t head_dim, int64_t row_length) {
  Carver counter;
  const BackwardBuffers counted(counter, head_dim, row_length);
  return counter.taken_words();
}

void attention_backward(Workers& workers, const Attention& operands,
                        const AttentionGradients& gradients) {
  const int64_t head_dim = operands.head_dim;
  const int64_t row_length = operands.row_length;
  workers.reserve(attention_backward_scratch_words(head_dim, row_length));
  const AttentionTiles tiles(operands, workers.arithmetic_for(operands.q.dtype));
  const bool holds_row = held_key_tiles(head_dim, row_length) * kTile >= row_length;
  const int64_t chunks = tiles.chunks_in_row();
  const Split split = split_of(tiles.rows() * tiles.key_heads(), workers.threads(),
                               operands.group_size * chunks, holds_row);
  const int64_t whole_tasks = split.tasks.begin;
  const int64_t chunk_tasks =
      split.shares > 0 ? 0 : split.tasks.size() * (1 + operands.group_size) * chunks;
  workers.for_tasks(whole_tasks + chunk_tasks, [&](int64_t index, float* scratch) {
    const Task task = index < whole_tasks ? whole_row_task(tiles, index)
                                          : chunk_task(tiles, split.tasks, operands.group_size,
                                                       index - whole_tasks);
    Pass(operands, gradients, tiles, buffers_in(scratch, operands), task).run();
  });
  if (split.shares > 0) run_shared(workers, operands, gradients, tiles, split);
}

}  // namespace tiercel::cpu
