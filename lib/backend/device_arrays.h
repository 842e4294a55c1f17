#pragma once

#include <vector>

#include "lib/backend/backend.h"

namespace optbench::backend {

// Owns typed arrays in a back end's memory, and frees them when it is destroyed.
class DeviceArrays {
 public:
  explicit DeviceArrays(Backend& backend) : backend_(backend) {}

  // The array is zeroed. A kernel may write a struct field by field, and compute-sanitizer would
  // report the download of its padding.
  template <class T>
  T* allocate(size_t count) {
    T* device = unwritten<T>(count);
    backend_.clear(device, count * sizeof(T));
    return device;
  }

  template <class T>
  T* copy(const std::vector<T>& items) {
    T* device = unwritten<T>(items.size());
    backend_.upload(items.data(), items.size() * sizeof(T), device);
    return device;
  }

 private:
  template <class T>
  T* unwritten(size_t count) {
    return reinterpret_cast<T*>(memory_.emplace_back(backend_.allocate(count * sizeof(T))).get());
  }

  Backend& backend_;
  std::vector<Memory> memory_;
};

}  // namespace optbench::backend
