#pragma once

#include <cstddef>
#include <string>

#include "lib/core/dtype.h"
#include "lib/core/shape.h"

namespace optbench::optim {

// A view of a contiguous tensor and of its gradient. Both are the caller's, lie in the back end's
// memory and outlive the optimizer. They need only be aligned to their element size.
struct Parameter {
  std::string name;
  Shape shape;
  DType dtype = DType::fp32;
  void* data = nullptr;
  DType grad_dtype = DType::fp32;
  const void* grad = nullptr;  // never written
  size_t group = 0;
};

// Throws InputError, naming the parameter, for a missing or misaligned pointer.
void validate(const Parameter& parameter);

}  // namespace optbench::optim
