// Where tensors live and kernels run.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "kernels/adam.h"
#include "kernels/grad_norm.h"
#include "kernels/tensor_work.h"
#include "lib/core/host_memory.h"

namespace optbench::backend {

struct Description {
  std::string backend;  // "cpu" or "cuda"
  std::string device;
  std::string isa;  // an instruction set, or a compute capability
};

// A fixed list of tensors, cut into work once so that a step allocates nothing.
class StepPlan {
 public:
  virtual ~StepPlan() = default;

  // Starts a step, with one entry of `groups` for each group. It may return before the step ends.
  virtual void launch(std::span<const kernels::AdamCoefficients> groups,
                      const kernels::NormRequest& norm) = 0;
  // The outcome of the last launch, once that has ended.
  virtual kernels::StepOutcome wait() = 0;
};

// Copies are ordered after earlier launches, end before they return, and may come from any thread.
// Device failures are ResourceErrors.
class Backend {
 public:
  virtual ~Backend() = default;

  virtual Description describe() const = 0;
  // Empty where device memory is the host's.
  virtual std::optional<uint64_t> free_device_bytes() const = 0;
  // Zeroed, and 64-byte aligned.
  virtual Memory allocate(size_t bytes) = 0;
  virtual void upload(const void* host, size_t bytes, void* device) = 0;
  virtual void download(const void* device, size_t bytes, void* host) = 0;
  // The plan must not outlive the back end.
  virtual std::unique_ptr<StepPlan> plan(std::vector<kernels::TensorWork> tensors,
                                         size_t group_count) = 0;
};

}  // namespace optbench::backend
