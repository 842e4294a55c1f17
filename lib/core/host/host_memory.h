#pragma once

#include <cstddef>
#include <memory>
#include <span>

namespace optbench {

// Memory that frees itself, on the host or on a device.
using Memory = std::shared_ptr<std::byte>;

// Zeroed and 64-byte aligned. Large sizes ask for huge pages. Throws ResourceError.
Memory allocate_host(size_t bytes);

// As many floats as a model has elements: unlike a vector's, their pages are first touched by the
// threads that use them.
class FloatArray {
 public:
  FloatArray() = default;
  explicit FloatArray(int64_t count)
      : memory_(allocate_host(static_cast<size_t>(count) * sizeof(float))) {}

  std::span<float> span(int64_t begin, size_t count) const {
    return {reinterpret_cast<float*>(memory_.get()) + begin, count};
  }

 private:
  Memory memory_;
};

}  // namespace optbench
