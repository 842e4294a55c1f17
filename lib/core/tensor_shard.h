// Which elements of a logical (whole, unsharded) tensor a rank holds.
#pragma once

#include <algorithm>
#include <cstdint>
#include <span>
#include <string>

#include "lib/core/shape.h"

namespace optbench {

// Maps an array's elements into the flattened logical tensor. A shard holds `run` of every `stride`
// elements, from `base` on, and the array starts at the shard's element `first`.
struct ElementMap {
  int64_t stride = kMaxElements;
  int64_t base = 0;
  int64_t run = kMaxElements;
  int64_t first = 0;

  int64_t logical(int64_t index) const {
    const int64_t at = first + index;
    return at < run ? base + at : at / run * stride + base + at % run;
  }
  ElementMap from(int64_t index) const { return {stride, base, run, first + index}; }
  // How many of the array's first `length` elements lie before `logical_index`.
  int64_t count_before(int64_t logical_index, int64_t length) const;

  // Calls visit(logical index, part) for each part of `values` that is logically contiguous.
  template <class T, class Visit>
  void for_each_run(std::span<T> values, Visit visit) const {
    for (int64_t done = 0; done < std::ssize(values);) {
      const int64_t count = std::min(std::ssize(values) - done, run - (first + done) % run);
      visit(logical(done), values.subspan(static_cast<size_t>(done), static_cast<size_t>(count)));
      done += count;
    }
  }

  bool operator==(const ElementMap&) const = default;
};

// What one tensor-parallel rank holds of a tensor.
struct TensorShard {
  Shape shape;
  ElementMap elements = {};
  // The length of the largest rank's shard. Every rank reserves this much, so that buffers line up.
  int64_t room = 0;
  int64_t pitch = 0;  // `elements.run` of the largest shard; 0 if the tensor is not split
  bool cuts_columns = false;

  int64_t length() const { return element_count(shape); }
  bool is_split() const { return pitch > 0; }
  // Whether, on every rank, the shard's blocks of `unit` elements are blocks of the logical tensor.
  bool keeps_blocks(int64_t unit) const {
    return !is_split() || (pitch % unit == 0 && (room == pitch || elements.stride % unit == 0));
  }
};

TensorShard whole_tensor(const Shape& shape);

struct Cut {
  size_t dimension = 0;
  int64_t share = 0;     // how much of the dimension each rank gets; the last get what is left
  int64_t sections = 1;  // equal parts of the dimension, each cut separately, as in a fused QKV
};

// Throws InputError if the shape lacks the cut's dimension, or the sections do not divide it.
TensorShard shard_of(const Shape& shape, const Cut& cut, int rank);

// Consecutive elements of a flattened shard, such as those whose state one rank owns.
struct Piece {
  ElementMap elements;
  int64_t length = 0;

  bool operator==(const Piece&) const = default;
};

// Returns "" if the pieces hold each of `length` logical elements exactly once, and otherwise says
// what is wrong. Reorders `pieces`.
std::string coverage_error(std::span<Piece> pieces, int64_t length);

}  // namespace optbench
