// Places every tensor's state in one allocation, and describes it to the kernels.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "kernels/tensor_work.h"
#include "lib/backend/backend.h"
#include "lib/core/precision.h"
#include "lib/optim/parameter.h"

namespace optbench::optim {

// What an optimizer allocates for the master and the moments of one tensor.
size_t state_bytes(const Precision& precision, int64_t length);

struct StateLayout {
  Memory memory;
  size_t bytes = 0;
  std::vector<kernels::TensorWork> tensors;
};

// The state starts as zeros. Throws InputError, naming the parameter, before it allocates.
StateLayout lay_out_state(backend::Backend& backend, const std::vector<Parameter>& parameters,
                          const StateFormats& formats);

}  // namespace optbench::optim
