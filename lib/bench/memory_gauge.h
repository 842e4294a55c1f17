// The memory that a subject really takes, as the system counts it.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>

#include "lib/backend/backend.h"

namespace optbench::bench {

// Make the gauge before the subject allocates. On the host it reads this process's resident set,
// and on a GPU the device's free memory, so nothing else may allocate meanwhile.
class MemoryGauge {
 public:
  // A null back end stands for the host. The back end must outlive the gauge.
  explicit MemoryGauge(const backend::Backend* backend);

  // The most that was in use during `work`, above the start; 0 if the system does not tell.
  uint64_t peak_during(const std::function<void()>& work) const;

 private:
  const backend::Backend* backend_;
  std::optional<uint64_t> free_on_device_;
  uint64_t resident_;
};

}  // namespace optbench::bench
