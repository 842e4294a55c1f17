// Which of a logical tensor's elements a rank holds.
#pragma once

#include <algorithm>
#include <cstdint>
#include <span>
#include <string>

#include "lib/core/shape.h"

namespace optbench {

// Of every `stride` elements of the flattened tensor, `run` are held, from `base` on. Element 0 is
// the `first` of those. The default is the identity.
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
  // How many of the first `length` elements lie before a logical index.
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
  // The elements of a full share. Buffers keep this much room on every rank, so that they line up.
  int64_t room = 0;
  int64_t pitch = 0;  // the run of a full share; 0 if the tensor is whole
  bool cuts_columns = false;

  int64_t length() const { return element_count(shape); }
  bool is_split() const { return pitch > 0; }
  // Whether blocks of `unit` elements are, on every rank, blocks of the logical tensor.
  bool keeps_blocks(int64_t unit) const {
    return !is_split() || (pitch % unit == 0 && (room == pitch || elements.stride % unit == 0));
  }
};

TensorShard whole_tensor(const Shape& shape);

struct Cut {
  size_t dimension = 0;
  int64_t share = 0;     // indices for each rank; the last ranks get what is left
  int64_t sections = 1;  // equal parts of the dimension that are each cut, as in a fused QKV
};

// Throws InputError for a cut that the shape does not have.
TensorShard shard_of(const Shape& shape, const Cut& cut, int rank);

// A flat run of a shard.
struct Piece {
  ElementMap elements;
  int64_t length = 0;

  bool operator==(const Piece&) const = default;
};

// Empty if the pieces hold each of `length` logical elements exactly once; otherwise it names an
// element that they do not. It sorts them.
std::string coverage_fault(std::span<Piece> pieces, int64_t length);

}  // namespace optbench
