// One tensor's state as plain fp32 values, converted on the host a piece at a time.
#pragma once

#include <cstdint>
#include <functional>
#include <span>

#include "kernels/tensor_work.h"
#include "lib/backend/backend.h"
#include "lib/core/precision.h"

namespace optbench::optim {

// Gives the values from `begin` on. It may be asked for the same ones twice.
using ValueSource = std::function<void(int64_t begin, std::span<float> values)>;

class StateAccess {
 public:
  StateAccess(backend::Backend& backend, const kernels::TensorWork& tensor)
      : backend_(backend), tensor_(tensor) {}

  bool has(Slot slot) const { return array_of(slot).codec != kernels::Codec::none; }
  void read(Slot slot, int64_t begin, std::span<float> values) const;
  // Rounds to nearest. The parameter and its master always change together.
  void write(Slot slot, const ValueSource& source) const;
  void copy_param_to_master() const;

 private:
  struct Array {
    kernels::Codec codec;
    std::byte* codes;
    float* scales;
  };

  Array array_of(Slot slot) const;
  int64_t scale_length(const Array& array) const;
  void read_array(const Array& array, int64_t begin, std::span<float> values) const;
  void read_split(int64_t begin, std::span<float> values) const;
  void write_array(const Array& array, const ValueSource& source) const;
  void write_split(const ValueSource& source) const;

  backend::Backend& backend_;
  const kernels::TensorWork& tensor_;
};

}  // namespace optbench::optim
