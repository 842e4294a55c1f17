// Where tensors live and kernels run.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "kernels/accumulation.h"
#include "kernels/exact_sum.h"
#include "kernels/fp8_cast.h"
#include "kernels/grad_norm.h"
#include "kernels/shard_cast.h"
#include "kernels/tensor_work.h"
#include "kernels/update_rule.h"
#include "lib/core/host/host_memory.h"

namespace optbench::backend {

struct Description {
  std::string backend;  // "cpu" or "cuda"
  std::string device;
  std::string isa;         // an instruction set, or a compute capability
  std::string place = {};  // tells a GPU from the others of its host
  size_t cache_bytes = 0;  // of the last level
};

struct TimedRange {
  std::string_view name;
  double seconds;
};

// A fixed list of tensors, cut into work once so that a step allocates nothing.
class StepPlan {
 public:
  virtual ~StepPlan() = default;

  // Starts a step, and may return before it ends. There is one input for each tensor, and at most
  // as many rules. The FP8 parameters that it updates are cast at its end.
  virtual void launch(std::span<const kernels::TensorInput> inputs,
                      std::span<const kernels::Coefficients> rules,
                      const kernels::NormRequest& norm) = 0;
  // The outcome of the last launch, once that has ended.
  virtual kernels::StepOutcome wait() = 0;

  // For a norm over several ranks. Both wait. The second takes finite gradients only.
  virtual kernels::PartialNorm sum_squares(std::span<const kernels::TensorInput> inputs) = 0;
  virtual kernels::ExactSum sum_squares_exactly(std::span<const kernels::TensorInput> inputs) = 0;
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
  // These four are queued like a launch.
  virtual void clear(void* device, size_t bytes) = 0;
  virtual void copy(const void* from, size_t bytes, void* to) = 0;
  virtual void accumulate(const kernels::Accumulation& work) = 0;
  virtual void cast_shard(const kernels::ShardCast& work, kernels::ShardPass pass) = 0;
  // Casts one FP8 parameter from its master, outside a step.
  virtual void cast(const kernels::CastWork& work) = 0;
  // Throws InputError while the device's stream is being captured into a graph. The host computes
  // each step's lr, bias correction and random key, so a replay would reuse those of one step.
  virtual void refuse_graph_capture() const {}
  // Marks a span of time for a profiler, where the back end has one. Ranges nest.
  virtual void begin_range(const char* /*name*/) {}
  virtual void end_range() {}
  // Times the ranges between these two calls, on a GPU with events. The second waits for them, and
  // gives them in the order that they began. Meanwhile only one thread may mark ranges.
  virtual void start_timing() = 0;
  virtual std::vector<TimedRange> stop_timing() = 0;
  // The plan must not outlive the back end.
  virtual std::unique_ptr<StepPlan> plan(std::vector<kernels::TensorWork> tensors,
                                         std::vector<kernels::CastWork> casts) = 0;
};

class ProfilerRange {
 public:
  ProfilerRange(Backend& backend, const char* name) : backend_(backend) {
    backend_.begin_range(name);
  }
  ProfilerRange(const ProfilerRange&) = delete;
  ProfilerRange& operator=(const ProfilerRange&) = delete;
  ~ProfilerRange() { backend_.end_range(); }

 private:
  Backend& backend_;
};

}  // namespace optbench::backend
