#pragma once

#include <cstddef>
#include <new>
#include <vector>

namespace optbench {

template <class T>
struct CacheLineAllocator {
  using value_type = T;
  static constexpr std::align_val_t kAlignment{64};

  CacheLineAllocator() = default;
  template <class Other>
  explicit CacheLineAllocator(const CacheLineAllocator<Other>& /*other*/) {}

  T* allocate(size_t count) {
    return static_cast<T*>(::operator new(count * sizeof(T), kAlignment));
  }
  void deallocate(T* data, size_t /*count*/) { ::operator delete(data, kAlignment); }
  bool operator==(const CacheLineAllocator&) const = default;
};

// Scratch space for a slice, which starts on a cache line. malloc puts plain vectors of 64 KiB
// 16 bytes further into a page each, and between those glibc's memcpy is 16 times slower on Zen 3.
using FloatBuffer = std::vector<float, CacheLineAllocator<float>>;

}  // namespace optbench
