// Reads and writes one tensor's state as fp32 values, converted on the host a piece at a time.
#pragma once

#include <cstdint>
#include <functional>
#include <span>

#include "lib/optim/state_layout.h"

namespace optbench::optim {

// Fills `values` with the elements from `begin` on. It may be asked for the same elements twice.
using ValueSource = std::function<void(int64_t begin, std::span<float> values)>;

ValueSource source_of(std::span<const float> values);

// An array of codes in a back end's memory, and its scales if the codec has any.
struct CodedArray {
  backend::Backend& backend;
  kernels::Codec codec;
  kernels::StateArray place;
  int64_t length;
  int block;                  // how many elements share a scale, or kPerTensor
  uint16_t* param = nullptr;  // the bf16 parameter, which a split master reads and writes too

  // `values` must not be empty.
  void read(int64_t begin, std::span<float> values) const;
  // Writes every element, rounded to nearest under fresh scales.
  void write(const ValueSource& source) const;

  std::byte* code_at(int64_t element) const {
    return static_cast<std::byte*>(place.codes) + element * code_bytes(codec);
  }
  int64_t scale_length() const { return is_scaled(codec) && block != kPerTensor ? block : length; }
};

class StateAccess {
 public:
  StateAccess(backend::Backend& backend, const ManagedTensor& tensor)
      : backend_(backend), managed_(tensor), tensor_(tensor.work) {}

  // The slot must be one that the tensor has. A factored moment reads as a value for each weight,
  // and cannot be written: that throws InputError.
  void read(Slot slot, int64_t begin, std::span<float> values) const;
  // Rounds to nearest. The parameter and its master change together.
  void write(Slot slot, const ValueSource& source) const;
  // adopt_param and adopt_master set the master, and leave the parameter alone. A delayed FP8 scale
  // records the new maximum, or the next cast would use a scale that fits the old weights.
  void adopt_param() const;
  void adopt_master(const ValueSource& source) const;  // writes the parameter of a split master

 private:
  CodedArray array_of(Slot slot) const;
  void read_factored(Slot slot, int64_t begin, std::span<float> values) const;
  // `element` indexes this tensor's codes, and `begin` is the same element's index in the matrix.
  void read_fp8_param(int64_t element, int64_t begin, std::span<float> values) const;

  backend::Backend& backend_;
  const ManagedTensor& managed_;
  const kernels::TensorWork& tensor_;
};

}  // namespace optbench::optim
