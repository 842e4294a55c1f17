#pragma once

#include <algorithm>

#include "lib/core/host/host_memory.h"
#include "lib/step/step.h"

namespace optbench::subject {

// A float for each element of a live run, which starts as zero. In a streamed run there is room
// for only one slice on each thread, and its owner fills that again from the steps it recalls.
class SliceValues {
 public:
  SliceValues() = default;
  explicit SliceValues(const RunLayout& layout) {
    if (layout.is_streamed()) {
      for (const SliceRange& range : layout.slices)
        thread_stride_ = std::max(thread_stride_, range.length);
    }
    array_ = FloatArray(layout.is_streamed() ? static_cast<int64_t>(layout.threads * thread_stride_)
                                             : layout.elements);
  }

  std::span<float> of(const StepSlice& slice) const {
    return array_.span(thread_stride_ == 0 ? slice.flat_begin()
                                           : static_cast<int64_t>(slice.thread * thread_stride_),
                       slice.range.length);
  }

 private:
  size_t thread_stride_ = 0;  // 0 if every element has a place of its own
  FloatArray array_;
};

}  // namespace optbench::subject
