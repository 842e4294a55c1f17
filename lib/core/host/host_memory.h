#pragma once

#include <cstddef>
#include <memory>
#include <span>

namespace optbench {

// Memory that frees itself, on the host or on a device.
using Memory = std::shared_ptr<std::byte>;

// Zeroed and 64-byte aligned. Large sizes ask for huge pages. Throws ResourceError.
Memory allocate_host(size_t bytes);

// A large array of floats. Unlike a vector, it does not write to its pages when it is made, so each
// page is first touched by the thread that uses it.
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
