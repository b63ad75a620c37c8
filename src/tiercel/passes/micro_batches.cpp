#include "tiercel/passes/micro_batches.h"

#include <algorithm>
#include <cmath>
#include <memory>
#include <utility>

#include "tiercel/model/wrapper.h"

namespace tiercel {
namespace {

/// A GPU's libraries tune or compile each new shape, so a size takes only this many values there.
constexpr int64_t kSizesOnDevice = 8;
/// cuDNN takes rows of such lengths alone.
constexpr int64_t kDeviceTokenMultiple = 128;

/// A full row may end in a few tokens that are no targets. It keeps its length, so that the rows
/// after it stay aligned, and lie where they do on a GPU.
constexpr int64_t kTrailingTokens = 3;

/// Gives each of the first tokens of a row the length of its document, which may go on past them.
void measure_documents(std::span<const int32_t> positions, std::span<int32_t> lengths) {
  size_t end = 0;
  for (size_t place = 0; place < lengths.size(); ++place) {
    if (place == end) end = std::ranges::find(positions.subspan(place + 1), 0) - positions.begin();
    lengths[place] = positions[end - 1] + 1;
  }
}

/// A document has at least two tokens in a row, so only padding ends with position 0.
int64_t length_without_padding(std::span<const int32_t> positions) {
  int64_t end = std::ssize(positions);
  while (end > 0 && positions[end - 1] == 0) --end;
  return end;
}

/// The rows of a micro-batch's inputs. The last two may be empty.
struct PackedRows {
  RowBuffers tokens;
  std::span<int32_t> predicting;
  std::span<int32_t> document_lengths;
  std::span<int32_t> is_real;
};

/// Counts and copies the real tokens of some rows. On a GPU all rows get one length, as cuDNN
/// needs.
class RealTokens {
 public:
  RealTokens(Range rows, int64_t row_length, const RowFill& expected, bool on_device, Needed needed)
      : rows_(rows),
        row_length_(row_length),
        on_device_(on_device),
        needed_(needed),
        lengths_(rows.size()) {
    // Until there is data, operations can be timed at the expected sizes.
    const auto share_of = [&](double share) {
      return std::max<int64_t>(1, std::llround(share * static_cast<double>(bound())));
    };
    for (int64_t row = 0; row < rows.size(); ++row) {
      lengths_[row] =
          std::clamp<int64_t>(share_of(expected.tokens) - row * row_length, 0, row_length);
    }
    settle(share_of(expected.targets));
    tokens.expected = tokens.count;
    targets.expected = targets.count;
  }

  int64_t bound() const { return rows_.size() * row_length_; }

  void count(RowBuffer& buffer, const RowPort& fill) {
    int64_t target_count = 0;
    for (int64_t row = 0; row < rows_.size(); ++row) {
      const RowBuffers given = buffer.read(fill, rows_.begin + row);
      const int64_t used = needed_ == Needed::all_tokens ? length_without_padding(given.positions)
                                                         : used_length(given.targets);
      lengths_[row] = used > 0 && used + kTrailingTokens >= row_length_ ? row_length_ : used;
      target_count += std::ranges::count_if(given.targets, [](int32_t id) { return id >= 0; });
    }
    settle(target_count);
  }

  void write(RowBuffer& buffer, const RowPort& fill, const PackedRows& rows) const {
    const auto& [packed, predicting, document_lengths, is_real] = rows;
    for (const std::span all : {packed.ids, packed.targets, predicting}) std::ranges::fill(all, -1);
    int32_t token = 0;
    int64_t target = 0;
    for (int64_t row = 0; row < rows_.size(); ++row) {
      if (lengths_[row] == 0) continue;
      const RowBuffers given = buffer.read(fill, rows_.begin + row);
      if (!document_lengths.empty()) {
        measure_documents(given.positions, document_lengths.subspan(token, lengths_[row]));
      }
      if (!is_real.empty()) {
        const std::span flags = is_real.subspan(token, lengths_[row]);
        std::ranges::fill(flags, 0);
        std::ranges::fill(flags.first(length_without_padding(given.positions)), 1);
      }
      for (int64_t place = 0; place < lengths_[row]; ++place, ++token) {
        packed.ids[token] = given.ids[place];
        packed.positions[token] = given.positions[place];
        if (given.targets[place] < 0) continue;
        predicting[target] = token;
        packed.targets[target++] = given.targets[place];
      }
    }
  }

  Extent tokens;
  Extent targets;
  RowCuts cuts;

 private:
  /// Whole units come off the end, so cuDNN takes a short row just if it has room for a full one.
  int64_t rounded(int64_t size, int64_t most) const {
    if (!on_device_ || size == 0) return size;
    const int64_t unit = round_up(ceil_div(most, kSizesOnDevice), kDeviceTokenMultiple);
    return most - (most - size) / unit * unit;
  }

  void settle(int64_t target_count) {
    cuts.length = rounded(std::ranges::max(lengths_), row_length_);
    cuts.ends.clear();
    tokens.count = 0;
    for (int64_t& length : lengths_) {
      if (length == 0) continue;
      if (on_device_) length = cuts.length;
      tokens.count += length;
      if (!on_device_) cuts.ends.push_back(tokens.count);
    }
    targets.count = rounded(target_count, bound());
  }

  Range rows_;
  int64_t row_length_;
  bool on_device_;
  Needed needed_;
  std::vector<int64_t> lengths_;
};

std::span<int32_t> row_in(Tensor rows, int64_t index) {
  return rows.slice_rows({index, index + 1}).values<int32_t>();
}

}  // namespace

RowPort as_looked_up(const ModelConfig& model, RowPort fill) {
  if (!model.wrapper || model.wrapper->placeholders.empty()) return fill;
  return [fill = std::move(fill), wrapper = model.wrapper,
          padding = static_cast<int32_t>(model.padding_token)](int64_t row,
                                                               const RowBuffers& buffers) {
    fill(row, buffers);
    for (const int32_t id : wrapper->placeholders) std::ranges::replace(buffers.ids, id, padding);
  };
}

RowBuffers RowBuffer::read(const RowPort& fill, int64_t row) {
  values_.assign(3 * length_, 0);
  const Tensor all = Tensor::dense(values_.data(), DType::i32, 3, length_);
  const RowBuffers buffers{row_in(all, 0), row_in(all, 1), row_in(all, 2)};
  std::ranges::fill(buffers.targets, -1);
  fill(row, buffers);
  return buffers;
}

std::vector<MicroBatch> read_micro_batches(Program& program, const GroupLayout& layout,
                                           int64_t row_length, RowFill expected,
                                           const RowPort& fill, const RotaryTables& rotary,
                                           Needed needed) {
  // The empty rows that fill up the last groups.
  const double own_share = static_cast<double>(layout.own_rows.size()) /
                           static_cast<double>(layout.groups * layout.rows);
  expected.tokens *= own_share;
  expected.targets *= own_share;
  const bool with_lengths = rotary.vary_up_to(row_length);
  const bool with_flags = needed == Needed::all_tokens;
  const int64_t flag_row = with_lengths ? 5 : 4;
  const auto buffer = std::make_shared<RowBuffer>(row_length);
  std::vector<MicroBatch> batches;
  for (int64_t index = 0; index < layout.micro_batches; ++index) {
    const Range rows = layout.micro_batch(index);
    const auto real =
        std::make_shared<RealTokens>(rows, row_length, expected, program.has_device(), needed);
    const Value all =
        program.temporary(DType::i32, with_flags ? flag_row + 1 : flag_row, real->bound());
    const auto part = [&](int64_t row, const Extent& used) {
      return all.slice_rows({row, row + 1}).within(nullptr, &used);
    };
    batches.push_back({part(0, real->tokens), part(1, real->tokens), part(3, real->targets),
                       part(2, real->targets), &real->cuts, index + 1 == layout.micro_batches,
                       rows.begin});
    if (with_flags) batches.back().is_real = part(flag_row, real->tokens);
    program.count_with([=] { real->count(*buffer, fill); });
    program.compute_on(
        Queue::host, {"read rows"},
        [=](Backend& /*backend*/, Tensor all) {
          real->write(*buffer, fill,
                      {{row_in(all, 0), row_in(all, 1), row_in(all, 2)},
                       row_in(all, 3),
                       with_lengths ? row_in(all, 4) : std::span<int32_t>(),
                       with_flags ? row_in(all, flag_row) : std::span<int32_t>()});
        },
        out(all));
    if (with_lengths) rotary.write_for_tokens(program, batches.back(), part(4, real->tokens));
  }
  return batches;
}

std::vector<MicroBatch> read_full_rows(Program& program, const GroupLayout& layout,
                                       int64_t row_length, const RowPort& fill) {
  const auto buffer = std::make_shared<RowBuffer>(row_length);
  std::vector<MicroBatch> batches;
  for (int64_t index = 0; index < layout.micro_batches; ++index) {
    const Range rows = layout.micro_batch(index);
    const Value all = program.temporary(DType::i32, 2, rows.size() * row_length);
    batches.push_back({.ids = all.slice_rows({0, 1}),
                       .positions = all.slice_rows({1, 2}),
                       .first_row = rows.begin});
    program.compute_on(
        Queue::host, {"read rows"},
        [=](Backend& /*backend*/, Tensor all) {
          for (int64_t row = 0; row < rows.size(); ++row) {
            const RowBuffers given = buffer->read(fill, rows.begin + row);
            std::ranges::copy(given.ids, &row_in(all, 0)[row * row_length]);
            std::ranges::copy(given.positions, &row_in(all, 1)[row * row_length]);
          }
        },
        out(all));
  }
  return batches;
}

}  // namespace tiercel
