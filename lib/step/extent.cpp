#include "lib/step/extent.h"

#include <fmt/format.h>

#include <algorithm>

#include "lib/core/errors.h"

namespace optbench::subject {

Extent::Extent(Shape shape, Shape offset, std::optional<Shape> shard,
               const std::optional<Ranges>& ranges, std::optional<Range> span)
    : shape_(std::move(shape)),
      offset_(std::move(offset)),
      shard_(std::move(shard)),
      span_(span),
      starts_{0} {
  int64_t room = element_count(shape_);
  if (offset_.empty()) offset_.resize(shape_.size());
  bool fits = offset_.size() == shape_.size() && (!shard_ || shard_->size() == shape_.size());
  const bool is_empty = shard_ && element_count(*shard_) == 0;
  for (size_t axis = 0; fits && axis < shape_.size(); ++axis) {
    fits = offset_[axis] >= 0 && offset_[axis] <= kMaxElements &&
           (is_empty || offset_[axis] + (shard_ ? (*shard_)[axis] : 0) <= shape_[axis]);
  }
  if (!fits)
    throw InputError(
        fmt::format("its shard and offset do not lie within shape {}", to_text(shape_)));
  room = shard_ ? element_count(*shard_) : room;
  const auto [first, last] = span_.value_or(Range{0, room});
  if (first < 0 || last < first || last > room || (span_ && !shard_))
    throw InputError("its span must lie within its shard_shape");
  room = last - first;
  int64_t covered = 0;
  for (const auto& [begin, end] : ranges.value_or(Ranges{{0, room}})) {
    if (begin < covered || end < begin || end > room)
      throw InputError(fmt::format("its ranges must ascend, apart, within {} elements", room));
    covered = end;
    if (begin == end) continue;
    ranges_.emplace_back(first + begin, first + end);
    starts_.push_back(starts_.back() + end - begin);
  }
  if (!shard_ && saved() == room) shard_ = shape_;
}

Shape Extent::origin() const {
  Shape origin = offset_;
  origin.push_back(span_ ? span_->first : 0);
  return origin;
}

std::optional<int64_t> Extent::shard_length() const {
  if (span_) return span_->second - span_->first;
  return shard_ ? std::optional(element_count(*shard_)) : std::nullopt;
}

int64_t Extent::logical_of_shard(int64_t index) const {
  const Shape& shard = shard_ ? *shard_ : shape_;
  int64_t logical = 0;
  int64_t stride = 1;
  for (size_t axis = shape_.size(); axis-- > 0;) {
    logical += (index % shard[axis] + offset_[axis]) * stride;
    index /= shard[axis];
    stride *= shape_[axis];
  }
  return logical;
}

int64_t Extent::logical(int64_t saved_index) const {
  return logical_of_shard(in_shard(saved_index));
}

int64_t Extent::in_shard(int64_t saved_index) const {
  const auto range = static_cast<size_t>(
      std::upper_bound(starts_.begin(), starts_.end(), saved_index) - starts_.begin() - 1);
  return ranges_.at(range).first + saved_index - starts_[range];
}

std::vector<int64_t> Extent::line_starts(bool of_rows) const {
  std::vector<int64_t> starts;
  const int64_t length = element_count(shard());
  if (shard().size() < 2 || length == 0) return starts;
  const int64_t columns = shard().back();
  const int64_t matrix = columns * shard()[shard().size() - 2];
  for (int64_t first = 0; first < length; first += of_rows ? columns : matrix) {
    for (int64_t column = 0; column < (of_rows ? 1 : columns); ++column)
      starts.push_back(logical_of_shard(first + column));
  }
  return starts;
}

std::vector<Extent::Run> Extent::runs() const {
  const Shape& shard = shard_ ? *shard_ : shape_;
  int64_t row = 1;
  for (size_t axis = shape_.size(); axis-- > 0;) {
    row *= shard[axis];
    if (shard[axis] != shape_[axis]) break;
  }
  std::vector<Run> all;
  int64_t saved = 0;
  for (auto [begin, end] : ranges_) {
    while (begin < end) {
      const int64_t length = std::min(end - begin, row - begin % row);
      all.push_back({logical_of_shard(begin), saved, length});
      begin += length;
      saved += length;
    }
  }
  return all;
}

std::vector<Overlap> overlaps(const Extent& first, const Extent& second) {
  if (first.saved() == 0 || first.shape() != second.shape()) return {};
  if (first == second) return {{0, 0, first.saved()}};
  const std::vector<Extent::Run> left = first.runs();
  const std::vector<Extent::Run> right = second.runs();
  std::vector<Overlap> shared;
  for (size_t i = 0, j = 0; i < left.size() && j < right.size();) {
    const Extent::Run& a = left[i];
    const Extent::Run& b = right[j];
    const int64_t begin = std::max(a.logical, b.logical);
    const int64_t end = std::min(a.logical + a.length, b.logical + b.length);
    if (begin < end)
      shared.push_back({a.saved + begin - a.logical, b.saved + begin - b.logical, end - begin});
    ++(a.logical + a.length == end ? i : j);
  }
  return shared;
}

std::vector<Overlap> overlaps_in_parts(const Extent& first, const Extent& second) {
  constexpr int64_t kLongestPart = 1 << 15;
  std::vector<Overlap> parts;
  for (const Overlap& shared : overlaps(first, second)) {
    for (int64_t done = 0; done < shared.length; done += kLongestPart)
      parts.push_back({shared.first + done, shared.second + done,
                       std::min(kLongestPart, shared.length - done)});
  }
  return parts;
}

}  // namespace optbench::subject
