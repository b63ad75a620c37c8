#include "tiercel/model/parts/rotary.h"

#include <algorithm>
#include <cmath>

#include "tiercel/model/parts/counting_row.h"

namespace tiercel {
namespace {

struct TokenPlace {
  int64_t position = 0;
  int64_t document_length = 0;
};

void fill_rotation_table(Tensor table, const RotaryConfig& rotary,
                         const std::function<TokenPlace(int64_t row)>& place_of) {
  const size_t pairs = rotary.frequencies.size();
  std::vector<float> of_long_document;
  int64_t long_length = 0;
  for (int64_t index = 0; index < table.rows; ++index) {
    const auto [position, length] = place_of(index);
    const bool is_long = rotary.is_long(length);
    if (is_long && length != long_length) {
      of_long_document = rotary.frequencies_of_long(length);
      long_length = length;
    }
    const std::vector<float>& frequencies = is_long ? of_long_document : rotary.frequencies;
    const float amplitude = rotary.amplitude * rotary.query_growth.at(position);
    auto* row = table.row<float>(index);
    for (size_t pair = 0; pair < pairs; ++pair) {
      // Rounded to fp32 as in `transformers`: models were trained on those angles.
      const float angle = static_cast<float>(position) * frequencies[pair];
      row[pair] = std::cos(angle) * amplitude;
      row[pair + pairs] = std::sin(angle) * amplitude;
    }
  }
}

RotaryConfig rotation_of_keys(RotaryConfig rotary) {
  rotary.query_growth = {};
  return rotary;
}

}  // namespace

std::optional<size_t> RotaryTables::add(const RotaryConfig& rotary) {
  if (rotary.frequencies.empty()) return {};
  const size_t index = std::ranges::find(rotations_, rotary) - rotations_.begin();
  if (index == rotations_.size()) rotations_.push_back(rotary);
  return index;
}

bool RotaryTables::vary_up_to(int64_t longest) const {
  return std::ranges::any_of(rotations_,
                             [&](const RotaryConfig& rotary) { return rotary.is_long(longest); });
}

int64_t RotaryTables::restart_length() const {
  const auto found = std::ranges::find_if(rotations_, &RotaryConfig::restarts_when_long);
  return found == rotations_.end() ? 0 : found->short_length;
}

std::vector<Value> RotaryTables::write_for_positions(Program& program, int64_t row_length) const {
  if (vary_up_to(row_length)) return {};
  return write(program, row_length, std::identity());
}

std::vector<Value> RotaryTables::write_for_last_tokens(Program& program,
                                                       const std::vector<int64_t>& lengths) const {
  return write(program, std::ssize(lengths), [&lengths](int64_t sequence) {
    return std::max<int64_t>(0, lengths[sequence] - 1);
  });
}

void RotaryTables::write_for_tokens(Program& program, MicroBatch& batch, Value lengths) const {
  batch.rotation_rows = counting_row(program, batch.tokens(), batch.positions.used_cols);
  for (const RotaryConfig& rotary : rotations_) {
    batch.rotations.push_back(
        row_for_each(program, batch.positions, DType::f32, 2 * std::ssize(rotary.frequencies)));
    program.compute_on(
        Queue::host, {"rotation table"},
        [rotary](Backend& /*backend*/, Tensor positions, Tensor lengths, Tensor table) {
          fill_rotation_table(table, rotary, [&](int64_t token) {
            return TokenPlace{positions.row<int32_t>(0)[token], lengths.row<int32_t>(0)[token]};
          });
        },
        in(batch.positions), in(lengths), out(batch.rotations.back()));
  }
}

std::vector<Value> RotaryTables::write(
    Program& program, int64_t rows, const std::function<int64_t(int64_t row)>& position_of) const {
  std::vector<Value> tables;
  tables.reserve(rotations_.size());
  for (const RotaryConfig& rotary : rotations_) {
    tables.push_back(program.temporary(DType::f32, rows, 2 * std::ssize(rotary.frequencies)));
    program.compute_on(
        Queue::host, {"rotation table"},
        [rotary, position_of](Backend& /*backend*/, Tensor table) {
          fill_rotation_table(table, rotary, [&](int64_t row) {
            const int64_t position = position_of(row);
            return TokenPlace{position, position + 1};
          });
        },
        out(tables.back()));
  }
  return tables;
}

Rotary::Rotary(RotaryTables& tables, const RotaryConfig& config, int64_t head_dim, int64_t first,
               bool adjacent)
    : query_table_(tables.add(config)),
      key_table_(tables.add(rotation_of_keys(config))),
      head_dim_(head_dim),
      first_(first),
      adjacent_(adjacent) {
  // Columns that do not turn would not grow.
  TIERCEL_ASSERT(config.query_growth.rate == 0 || 2 * std::ssize(config.frequencies) == head_dim);
}

void Rotary::turn(const Pass& pass, const MicroBatch& batch, size_t table, Value x,
                  bool back) const {
  const bool by_token = !batch.rotations.empty();
  pass.program.compute(
      {"rotate"},
      [back, head_dim = head_dim_, first = first_, adjacent = adjacent_](
          Backend& backend, Tensor x, Tensor table, Tensor rows) {
        backend.rotate({x, table, rows, back, head_dim, first, adjacent});
      },
      inout(x), in((by_token ? batch.rotations : pass.rotations).at(table)),
      in(by_token ? batch.rotation_rows : batch.positions));
}

}  // namespace tiercel
