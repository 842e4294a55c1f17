// Which elements of a logical tensor a trace file holds: ranges of a rectangular shard, or of a
// span of that shard, as ZeRO cuts it.
#pragma once

#include <cstdint>
#include <optional>
#include <utility>
#include <vector>

#include "lib/core/shape.h"

namespace optbench::subject {

using Range = std::pair<int64_t, int64_t>;  // [begin, end)
using Ranges = std::vector<Range>;

class Extent {
 public:
  // Elements that are contiguous both in the logical tensor and in the file.
  struct Run {
    int64_t logical;
    int64_t saved;
    int64_t length;
  };

  // `span` is the part of the flattened shard that the rank holds, and `ranges` are what was saved
  // of that part; each is everything if absent. A sampled shard of unknown shape is taken to be
  // whole rows. Throws InputError.
  Extent(Shape shape, Shape offset, std::optional<Shape> shard, const std::optional<Ranges>& ranges,
         std::optional<Range> span = std::nullopt);

  const Shape& shape() const { return shape_; }
  const Shape& offset() const { return offset_; }
  // The shard's shape; the tensor's if that is not known.
  const Shape& shard() const { return shard_ ? *shard_ : shape_; }
  // The offset and then the span's start. It tells the parts of one tensor apart.
  Shape origin() const;
  int64_t saved() const { return starts_.back(); }  // the number of saved values
  std::optional<int64_t> shard_length() const;      // that the rank holds; empty if it is unknown
  bool holds_whole_shard() const { return shard_length() == saved(); }

  // The index, in the flattened logical tensor, of a saved value.
  int64_t logical(int64_t saved_index) const;
  // The same in the flattened shard.
  int64_t in_shard(int64_t saved_index) const;
  // The logical index of the first element of each of the shard's rows, or else of its columns.
  std::vector<int64_t> line_starts(bool of_rows) const;
  // The saved elements as runs, in ascending order.
  std::vector<Run> runs() const;

  bool operator==(const Extent&) const = default;

 private:
  int64_t logical_of_shard(int64_t index) const;

  Shape shape_;
  Shape offset_;
  std::optional<Shape> shard_;
  std::optional<Range> span_;
  Ranges ranges_;                // within the shard
  std::vector<int64_t> starts_;  // where each range starts among the saved values, then their count
};

// Elements that two extents share, by their places among the saved values.
struct Overlap {
  int64_t first;
  int64_t second;
  int64_t length;
};

std::vector<Overlap> overlaps(const Extent& first, const Extent& second);
// The same elements, in parts that are short enough to read at once and to share among threads.
std::vector<Overlap> overlaps_in_parts(const Extent& first, const Extent& second);

}  // namespace optbench::subject
