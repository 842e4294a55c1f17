// The arrays that hold one tensor's state, under the names that every kind of checkpoint gives
// them.
#pragma once

#include <string>
#include <vector>

#include "lib/core/precision.h"
#include "lib/optim/state_layout.h"

namespace optbench::optim {

struct ArraySpec {
  enum class Content : uint8_t { codes, scales, delayed_state };

  std::string key;  // such as "exp_avg" or "exp_avg.scales"
  Slot slot;
  Content content;
  std::string dtype;  // as safetensors names it
  int64_t length;

  size_t bytes() const;
};

// Of a piece of `length` elements, in a logical tensor of that shape.
// An FP8 parameter's scales are listed only under delayed scaling; others follow from the master.
std::vector<ArraySpec> arrays_of(const Storage& storage, const Shape& shape, int64_t length);

// The array's address on the back end. Null for an empty FP8 parameter's scale and history.
void* address_of(const ManagedTensor& tensor, const ArraySpec& array);

}  // namespace optbench::optim
