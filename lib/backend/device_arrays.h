#pragma once

#include <vector>

#include "lib/backend/backend.h"

namespace optbench::backend {

// Owns typed arrays in a back end's memory, and frees them when it is destroyed.
class DeviceArrays {
 public:
  explicit DeviceArrays(Backend& backend) : backend_(backend) {}

  template <class T>
  T* allocate(size_t count) {
    return reinterpret_cast<T*>(memory_.emplace_back(backend_.allocate(count * sizeof(T))).get());
  }

  template <class T>
  T* copy(const std::vector<T>& items) {
    T* device = allocate<T>(items.size());
    backend_.upload(items.data(), items.size() * sizeof(T), device);
    return device;
  }

 private:
  Backend& backend_;
  std::vector<Memory> memory_;
};

}  // namespace optbench::backend
