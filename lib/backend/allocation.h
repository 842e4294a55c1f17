// Allocates arrays in a back end's memory. A GPU's is zeroed only where zeros are needed, so that a
// sanitizer can see a read of what nothing has written.
#pragma once

#include <span>
#include <vector>

#include "lib/backend/backend.h"

namespace optbench::backend {

Memory allocate_zeros(Backend& backend, size_t bytes);

// Whether the environment has OPTBENCH_SEPARATE_ARRAYS=1, which is for runs under a sanitizer.
bool separates_arrays();

struct ArrayRequest {
  size_t bytes = 0;
  size_t room = 0;  // with the padding that comes before the next array
  bool needs_zeros = false;
};

struct AllocatedArrays {
  Memory owner;  // of all the arrays
  std::vector<std::byte*> starts;
};

// Lays the arrays end to end in one allocation. If separates_arrays(), each is instead an
// allocation of exactly its bytes, so that a sanitizer can see an access past its end.
AllocatedArrays allocate_arrays(Backend& backend, std::span<const ArrayRequest> arrays);

}  // namespace optbench::backend
