#include "lib/verify/checkpoint/array_prints.h"

namespace optbench::verify {

void ArrayPrints::take(std::span<const subject::Lane> lanes) {
  std::vector<subject::Bundle> bundles;
  for (const subject::Lane& lane : lanes) {
    if (prints_.try_emplace(lane.array).second) bundles.push_back({lane});
  }
  const std::vector<ArrayPrint> prints = subject::measure_bundles(
      bundles, pool_,
      [](const subject::Stretch& part) { return print_of(part.lanes[0], part.first); });
  for (size_t at = 0; at < prints.size(); ++at) prints_[bundles[at][0].array] = prints[at];
}

std::optional<ArrayPrints::Key> ArrayPrints::key_of(const subject::SavedArray& array) const {
  const ArrayPrint& print = of(array);
  if (print.survey.is_zero()) return std::nullopt;
  return Key{array.length(), print.in_order};
}

}  // namespace optbench::verify
