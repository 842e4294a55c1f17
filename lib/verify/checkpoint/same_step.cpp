#include "lib/verify/checkpoint/same_step.h"

#include <fmt/format.h>

#include <cmath>
#include <set>

#include "lib/core/text.h"

namespace optbench::verify {
namespace {

using subject::SavedArray;
using subject::SavedTensor;

// Rounding to any format that is in use, 4-bit ones included, moves an array by less than this
// share of its norm. Unrelated arrays of one size are about 1.4 apart.
constexpr double kFarthestRounding = 0.5;

bool has_other_shape(const ArrayPair& pair) {
  const auto without_ones = [](Shape shape) {
    std::erase(shape, 1);
    return shape;
  };
  const Shape a = without_ones(pair.first->shape);
  const Shape b = without_ones(pair.second->shape);
  // Some formats keep every array flat.
  return a != b && a.size() > 1 && b.size() > 1;
}

// The causes that the two arrays show alone.
std::optional<StateDifference> plain_cause(const ArrayPair& pair, const ArrayComparison& seen) {
  const int64_t length = pair.first->length();
  const std::string shapes = fmt::format("is {} in the first, and {} in the second",
                                         to_text(pair.first->shape), to_text(pair.second->shape));
  if (pair.second->length() != length && seen.differing == 0)
    return pair.difference(pair.second->length() < length ? "truncated" : "changed", shapes);
  if (!seen.earliest) return pair.difference("reordered", shapes + ", with the same flat values");
  if (pair.second->length() != length) return std::nullopt;
  if (seen.rounded_to_bf16 == seen.differing)
    return pair.difference("rounded", "was rounded to bf16");
  if (seen.cut_to_bf16 == seen.differing)
    return pair.difference("rounded", "was cut to bf16, with its low 16 bits dropped");
  if (seen.widened == seen.differing)
    return pair.difference("rounded",
                           "has more bits in the second; the first's is its rounding to bf16");
  // Zeroing a tiny array is a rounding to fp16 too, but says less.
  if (seen.rounded_to_fp16 == seen.differing && seen.zeroed < seen.differing)
    return pair.difference(
        "rounded",
        fmt::format(
            "was rounded to fp16{}",
            seen.zeroed == 0 ? "" : ", where " + counted(seen.zeroed, "value") + " became zero"));
  return std::nullopt;
}

class DifferenceNamer {
 public:
  // Reads the arrays in question, and every array of the first that one of them could be.
  DifferenceNamer(subject::Checkpoint& first, subject::Checkpoint& second,
                  const std::vector<const ArrayPair*>& unexplained, ArrayPrints& prints)
      : prints_(prints) {
    std::vector<subject::Lane> lanes;
    std::set<int64_t> lengths;
    for (const ArrayPair* pair : unexplained) {
      lanes.insert(lanes.end(), {{&first, pair->first}, {&second, pair->second}});
      lengths.insert({pair->first->length(), pair->second->length()});
    }
    std::vector<std::pair<const SavedTensor*, const SavedArray*>> candidates;
    for (const SavedTensor& tensor : first.index().tensors) {
      for (const SavedArray& array : tensor.arrays) {
        if (!lengths.contains(array.length())) continue;
        lanes.push_back({&first, &array});
        candidates.emplace_back(&tensor, &array);
      }
    }
    prints.take(lanes);
    for (const auto& [tensor, array] : candidates) {
      if (const auto key = prints.key_of(*array))
        sources_.emplace(*key, fmt::format("{} of {}", array->key, tensor->name));
    }
  }

  StateDifference name(const ArrayPair& pair, const ArrayComparison& seen) const {
    const ArrayPrint& before = prints_.of(*pair.first);
    const ArrayPrint& after = prints_.of(*pair.second);
    const std::optional<ArrayPrints::Key> key = prints_.key_of(*pair.second);
    if (!key) return pair.difference("reset", "is all zero in the second");
    if (before.survey.is_zero())
      return pair.difference("changed", "is all zero in the first, and not in the second");
    const bool is_near = key == prints_.key_of(*pair.first);
    if (const auto source = sources_.find(*key); source != sources_.end() && !is_near)
      return pair.difference("swapped", "now has the values that " + source->second + " had");
    if (pair.first->length() != pair.second->length())
      return pair.difference(
          "changed", fmt::format("is {} in the first, and {} with other values in the second",
                                 to_text(pair.first->shape), to_text(pair.second->shape)));
    if (before.in_any_order == after.in_any_order && !is_near)
      return pair.difference("reordered",
                             "has the same values in another order, as after a transposition or "
                             "when shards are joined wrongly");
    return name_by_values(pair, seen);
  }

 private:
  static StateDifference name_by_values(const ArrayPair& pair, const ArrayComparison& seen) {
    const ArrayComparison::Place place = seen.earliest.value_or(ArrayComparison::Place{});
    if (seen.zeroed == seen.differing)
      return pair.difference(
          seen.latest + 1 == seen.second.count && place.index > 0 ? "truncated" : "reset",
          fmt::format("has lost {} to zero, from element {} to {} of {}",
                      counted(seen.differing, "value"), with_commas(place.index),
                      with_commas(seen.latest), with_commas(seen.second.count)));
    const double distance = std::sqrt(seen.error_squares / seen.second.squares);
    if (!pair.second->format.lossless() && !(pair.first->format == pair.second->format) &&
        distance < kFarthestRounding)
      return pair.difference("rounded",
                             fmt::format("is kept as {} in the second, and has moved by {:.2g} of "
                                         "its norm",
                                         pair.second->format.name(), distance));
    return pair.difference(
        "changed", fmt::format("differs in {} of {}; element {} is {:.9g}, and then {:.9g}",
                               with_commas(seen.differing), counted(seen.second.count, "value"),
                               place.index, place.first, place.second));
  }

  const ArrayPrints& prints_;
  std::map<ArrayPrints::Key, std::string> sources_;
};

}  // namespace

bool is_kept_or_rounded(const ArrayComparison& comparison) {
  return std::max({comparison.rounded_to_bf16, comparison.rounded_to_fp16, comparison.cut_to_bf16,
                   comparison.widened}) == comparison.differing;
}

void name_differences(subject::Checkpoint& first, subject::Checkpoint& second,
                      const Pairing& pairing, std::span<const ArrayComparison> comparisons,
                      ArrayPrints& prints, CheckpointDifference& found) {
  std::vector<const ArrayPair*> unexplained;
  for (size_t at = 0; at < comparisons.size(); ++at) {
    const ArrayPair& pair = pairing.arrays[at];
    if (comparisons[at].differing == 0 && pair.first->length() == pair.second->length() &&
        !has_other_shape(pair))
      continue;
    if (std::optional<StateDifference> cause = plain_cause(pair, comparisons[at])) {
      found.add(std::move(*cause));
    } else {
      unexplained.push_back(&pair);
    }
  }
  const DifferenceNamer namer(first, second, unexplained, prints);
  for (const ArrayPair* pair : unexplained)
    found.add(namer.name(*pair, comparisons[static_cast<size_t>(pair - pairing.arrays.data())]));
}

}  // namespace optbench::verify
