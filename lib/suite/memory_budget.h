// Refuses a case that cannot fit, before it allocates.
#pragma once

#include <cstdint>
#include <optional>

#include "lib/suite/case.h"

namespace optbench::suite {

struct MemoryNeed {
  double subject = 0;  // parameters, gradients and state, on the back end
  double harness = 0;  // always on the host
};

MemoryNeed memory_need(const workload::Model& model, const CaseConfig& config);

struct FreeMemory {
  uint64_t host = 0;
  std::optional<uint64_t> device;  // empty where the subject uses the host's
};

// Throws ResourceError with the size, and the changes that would make it fit.
void require_memory(const Case& test, const FreeMemory& free);

}  // namespace optbench::suite
