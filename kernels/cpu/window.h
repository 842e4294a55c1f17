// Cuts a range into what the vector loops can take: whole units, and one padded unit for the rest.
// A unit is a block under Scaling::block, and otherwise `vector_length` elements.
#pragma once

#include <cstddef>
#include <cstdint>

#include "kernels/cpu/kernel_set.h"

namespace optbench::kernels::cpu {

// Every pointer points to the window's first element, or to the scale of that element's block.
struct Window {
  int64_t first;     // index in the tensor
  IndexMap logical;  // maps the window's elements to their random draws
  int64_t length;
  int block_shift;  // log2 of the block length
  void* param;
  const void* grad;
  StateArray state[kStateCount];
  uint64_t key[kStateCount];
  Formats formats;
  Coefficients coefficients;
  float grad_scale;
  bool streams_param;
};

// Non-temporal stores need a bf16 parameter that is never read and is aligned to a cache line.
inline bool may_stream(const UpdateRange& range) {
  const Formats& f = range.tensor->formats;
  return range.streams_param && f.param == Codec::bf16 && is_whole_master(f.master) &&
         reinterpret_cast<uintptr_t>(range.tensor->param) % 64 == 0;
}

Window whole_units(const UpdateRange& range, int64_t vector_length);

// A copy of the elements after `body`, filled up with zeros. Zeros update to zero, or to NaN when
// eps is 0, so they never raise a maximum.
class PaddedTail {
 public:
  PaddedTail(const UpdateRange& range, const Window& body, int64_t vector_length);
  PaddedTail(const PaddedTail&) = delete;
  PaddedTail& operator=(const PaddedTail&) = delete;

  const Window& window() const { return padded_; }
  void write_back();

 private:
  using Array = std::byte[kLargestBlock * sizeof(float)];

  Window original_;
  Window padded_;
  alignas(64) Array param_;
  alignas(64) Array grad_;
  alignas(64) Array state_[kStateCount];
};

}  // namespace optbench::kernels::cpu
