#include "lib/core/tensor_shard.h"

#include <fmt/format.h>

#include <tuple>

#include "lib/core/errors.h"

namespace optbench {

int64_t ElementMap::count_before(int64_t logical_index, int64_t length) const {
  const int64_t held =
      logical_index / stride * run + std::clamp<int64_t>(logical_index % stride - base, 0, run);
  return std::clamp<int64_t>(held - first, 0, length);
}

TensorShard whole_tensor(const Shape& shape) { return {shape, {}, element_count(shape)}; }

TensorShard shard_of(const Shape& shape, const Cut& cut, int rank) {
  if (element_count(shape) == 0) return whole_tensor(shape);
  if (cut.dimension >= shape.size() || cut.share < 1 || cut.sections < 1 || rank < 0 ||
      shape[cut.dimension] % cut.sections != 0) {
    throw InputError(fmt::format("shape {} has no dimension {} of {} sections to cut every {}",
                                 to_text(shape), cut.dimension, cut.sections, cut.share));
  }
  const auto after = shape.begin() + static_cast<ptrdiff_t>(cut.dimension) + 1;
  const int64_t inner = element_count({after, shape.end()});
  const int64_t section = shape[cut.dimension] / cut.sections;
  const int64_t begin = std::min(section, rank * cut.share);
  const int64_t count = std::min(section - begin, cut.share);
  TensorShard shard{shape};
  shard.shape[cut.dimension] = cut.share * cut.sections;
  shard.room = shard.length();
  shard.shape[cut.dimension] = count * cut.sections;
  shard.pitch = cut.share * inner;
  // Even an empty shard has a run of 1, since ElementMap divides by it.
  shard.elements = {section * inner, begin * inner, std::max<int64_t>(count * inner, 1)};
  shard.cuts_columns = after == shape.end();
  return shard;
}

// Pieces with the same base must fill their shard, and the shards' runs must fill a whole stride.
std::string coverage_error(std::span<Piece> pieces, int64_t length) {
  const auto fault = [](int64_t element, bool is_doubled) {
    return fmt::format("element {} has {}", element, is_doubled ? "two owners" : "no owner");
  };
  const auto end = std::partition(pieces.begin(), pieces.end(),
                                  [](const Piece& piece) { return piece.length > 0; });
  std::sort(pieces.begin(), end, [](const Piece& a, const Piece& b) {
    return std::tie(a.elements.base, a.elements.first) <
           std::tie(b.elements.base, b.elements.first);
  });
  if (pieces.begin() == end) return length == 0 ? "" : fault(0, false);
  const int64_t stride = std::min(pieces.front().elements.stride, length);
  if (stride == 0 || length % stride != 0) return "its shards do not fit its shape";

  int64_t next_base = 0;
  for (auto piece = pieces.begin(); piece != end;) {
    const ElementMap shard = piece->elements.from(-piece->elements.first);
    if (std::min(shard.stride, length) != stride) return "its shards are cut in different ways";
    if (shard.base != next_base)
      return fault(std::min(shard.base, next_base), shard.base < next_base);
    int64_t filled = 0;
    for (; piece != end && piece->elements == shard.from(piece->elements.first); ++piece) {
      const int64_t first = piece->elements.first;
      if (first != filled) return fault(shard.logical(std::min(first, filled)), first < filled);
      filled += piece->length;
    }
    const int64_t run = std::min(shard.run, length);
    if (filled < length / stride * run) return fault(shard.logical(filled), false);
    next_base += run;
    if (filled > length / stride * run || next_base > stride) return "a piece runs past its end";
  }
  return next_base == stride ? "" : fault(next_base, false);
}

}  // namespace optbench
