#include "tiercel/audit/planting.h"

#include <algorithm>
#include <numeric>

#include "tiercel/core/hash.h"
#include "tiercel/data/data_size.h"
#include "tiercel/data/packed_part.h"
#include "tiercel/data/permutation.h"
#include "tiercel/job/settings.h"

namespace tiercel {
namespace {

constexpr int64_t kMostCanaries = 1'000;
constexpr int64_t kMostCanaryCopies = 1'000'000;
/// With a canary, they make 2^10 candidates.
constexpr int64_t kDecoys = 1'023;
/// Longer than the usual context of the goldfish mask, like a prefix in words.
constexpr int64_t kDrawnPrefixTokens = 16;
constexpr int64_t kCopiedTogetherTokens = 1 << 16;

void check_planting(const Planting& planting) {
  for (const int64_t repeats : planting.repeats) {
    if (repeats >= 1 && repeats <= kMostCanaryRepeats) continue;
    throw UserError("--canary-repeats cannot have {}. Each must be from 1 to {}.", repeats,
                    kMostCanaryRepeats);
  }
  const int64_t copies = std::reduce(planting.repeats.begin(), planting.repeats.end(), int64_t{0});
  if (planting.count < 1 || planting.count > kMostCanaries || planting.repeats.empty() ||
      planting.count * std::ssize(planting.repeats) > kMostCanaries ||
      planting.count * copies > kMostCanaryCopies) {
    throw UserError(
        "--canaries {} at each of --canary-repeats is out of range. Plant from 1 to {} secrets, in "
        "at most {} copies.",
        planting.count, kMostCanaries, kMostCanaryCopies);
  }
}

CanaryFormat draw_format(int64_t vocabulary, uint64_t key) {
  int64_t drawn = 0;
  const auto draw = [&] {
    return static_cast<int32_t>(permuted(drawn++ % vocabulary, vocabulary, key));
  };
  CanaryFormat format;
  for (std::vector<int32_t>& ids : format.digits) ids.push_back(draw());
  std::generate_n(std::back_inserter(format.prefix), kDrawnPrefixTokens, draw);
  return format;
}

Canaries draw_canaries(const Planting& planting, int64_t vocabulary, uint64_t key) {
  constexpr int64_t kSecrets = 1'000'000'000'000;
  int64_t drawn = 0;
  const auto draw = [&] {
    return fmt::format("{:0{}}", permuted(drawn++, kSecrets, key), kSecretDigits);
  };
  Canaries canaries{planting.format.prefix.empty() ? draw_format(vocabulary, ~key)
                                                   : planting.format};
  for (const int64_t repeats : planting.repeats) {
    for (int64_t i = 0; i < planting.count; ++i) canaries.repeats[draw()] = repeats;
  }
  std::generate_n(std::back_inserter(canaries.decoys), kDecoys, draw);
  return canaries;
}

/// The canaries' records, in a random order.
class CanaryCopies {
 public:
  CanaryCopies(const Canaries& canaries, const std::vector<int32_t>& ending, uint64_t key)
      : key_(key) {
    for (const auto& [secret, repeats] : canaries.repeats) {
      owners_.insert(owners_.end(), repeats, static_cast<int32_t>(spelled_.size()));
      std::vector<int32_t>& ids = spelled_.emplace_back(canaries.format.spell(secret));
      ids.insert(ids.end(), ending.begin(), ending.end());
    }
  }

  /// Writes more of them, until `done` in `total` are written.
  void catch_up(int64_t done, int64_t total, TokenFileWriter& writer) {
    for (const int64_t count = std::ssize(owners_); written_ * total < done * count; ++written_) {
      writer.append(spelled_[owners_[permuted(written_, count, key_)]]);
      writer.end_document({.file = kPlantedFile});
    }
  }

 private:
  uint64_t key_;
  std::vector<std::vector<int32_t>> spelled_;
  std::vector<int32_t> owners_;
  int64_t written_ = 0;
};

/// A part that --mix does not repeat. More rows only keep it so.
size_t unrepeated_part(const PackedFile& packed) {
  const auto rows_per_weight = [&](size_t part) {
    return static_cast<double>(packed.parts[part].rows()) / packed.file.parts()[part].weight;
  };
  size_t found = 0;
  for (size_t part = 1; part < packed.parts.size(); ++part) {
    if (rows_per_weight(part) > rows_per_weight(found)) found = part;
  }
  return found;
}

void copy_document(const TokenFile& file, const Document& document, TokenFileWriter& writer) {
  const Range tokens = document.tokens;
  for (int64_t begin = tokens.begin; begin < tokens.end; begin += kCopiedTogetherTokens) {
    std::vector<int32_t> ids(std::min(kCopiedTogetherTokens, tokens.end - begin));
    std::vector<int32_t> labels(ids.size());
    file.read_tokens(begin, ids, labels);
    std::vector<uint8_t> is_target(ids.size());
    std::ranges::transform(labels, is_target.begin(), [](int32_t label) { return label >= 0; });
    writer.append(ids, is_target);
  }
  writer.end_document({document.file, document.line, document.whole, document.continues_record});
}

/// Copies the documents of one side. Those of `host_part` get the `copies` between them.
void copy_side(const TokenFile& file, const BatchOptions& options,
               const std::filesystem::path& target, const Progress& progress,
               CanaryCopies* copies = nullptr, size_t host_part = 0) {
  const Selection selection(file, options);
  TokenFileWriter writer(target);
  Range indices;
  for (size_t part = 0; part < file.parts().size(); ++part) {
    indices = {indices.end, file.parts()[part].end};
    const bool is_host = copies != nullptr && part == host_part;
    for (int64_t index = indices.begin; index < indices.end; ++index) {
      progress(static_cast<double>(index) / static_cast<double>(file.header().documents));
      Document document = file.document(index);
      if (is_host && !document.continues_record) {
        copies->catch_up(index - indices.begin, indices.size(), writer);
      }
      if (selection.narrow(document)) copy_document(file, document, writer);
    }
    if (is_host) copies->catch_up(indices.size(), indices.size(), writer);
    writer.end_part(file.parts()[part].weight);
  }
  writer.finish(file.notes());
}

}  // namespace

Canaries plant_canaries(const TrainOptions& options, const Planting& planting,
                        const Progress& progress) {
  check_planting(planting);
  BatchOptions batches =
      resolve_settings(options, options.grid ? Grid{*options.grid}.ranks() : 1).batches;
  // The canaries' own targets would hide data that has none, or loses many.
  open_batches(options.tokens, batches, {});
  const PackedFile packed(options.tokens, batches);
  const uint64_t key = mix_bits(options.seed, packed.file.header().fingerprint) ^ planting.key;
  Canaries canaries = draw_canaries(planting, batches.vocabulary, key);
  canaries.split = {batches.seed, batches.holdout};
  canaries.format.require_room(batches.row_length, std::ssize(planting.ending));

  CanaryCopies copies(canaries, planting.ending, mix_bits(key));
  copy_side(packed.file, batches, planting.tokens, progress, &copies, unrepeated_part(packed));
  if (batches.holdout > 0) {
    batches.side = Side::held_out;
    copy_side(packed.file, batches, planting.held_out_tokens, progress);
  }
  return canaries;
}

}  // namespace tiercel
