// The interface to a device (CPU or GPU): its memory, copies and kernel launches.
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
#include "kernels/coefficients.h"
#include "kernels/exact_sum.h"
#include "kernels/fp8_cast.h"
#include "kernels/grad_norm.h"
#include "kernels/line_sums.h"
#include "kernels/matrix_cast.h"
#include "kernels/matrix_product.h"
#include "kernels/shard_cast.h"
#include "kernels/tensor_work.h"
#include "lib/core/host/host_memory.h"

namespace optbench::backend {

struct Description {
  std::string backend;  // "cpu" or "cuda"
  std::string device;
  std::string isa;         // an instruction set, or a compute capability
  std::string place = {};  // a GPU's UUID, which tells it from the others on its host
  size_t cache_bytes = 0;  // the size of the last-level cache
};

struct TimedRange {
  std::string_view name;
  double seconds;
};

// `count` rows of `bytes` each, in a back end's memory. A pitch is the distance between two rows.
struct RowCopy {
  const void* from;
  size_t from_pitch;
  void* to;
  size_t to_pitch;
  size_t count;
  size_t bytes;
};

// A fixed list of tensors, cut into work once so that a step allocates nothing.
class StepPlan {
 public:
  virtual ~StepPlan() = default;

  // Starts a step, and may return before it ends. `inputs` has one entry for each tensor, and
  // `rules` no more than that. The step ends by casting the FP8 parameters that it updated.
  virtual void launch(std::span<const kernels::TensorInput> inputs,
                      std::span<const kernels::Coefficients> rules,
                      const kernels::NormRequest& norm) = 0;
  // Queues the update of one tensor alone, with no norm and no cast. It may be called for a tensor
  // again only once the host has waited for later work, such as another plan's launch.
  virtual void update_one(size_t tensor, const void* grad, const kernels::Coefficients& rule,
                          float grad_scale) = 0;
  // Waits for the last launch to end, and returns its outcome.
  virtual kernels::StepOutcome wait() = 0;

  // One rank's part of a global norm. Both calls block. The exact sum needs finite gradients.
  virtual kernels::PartialNorm sum_squares(std::span<const kernels::TensorInput> inputs) = 0;
  virtual kernels::ExactSum sum_squares_exactly(std::span<const kernels::TensorInput> inputs) = 0;
};

// Uploads and downloads run after earlier launches, block until done, and may come from any thread.
// Device failures throw ResourceError.
class Backend {
 public:
  virtual ~Backend() = default;

  virtual Description describe() const = 0;
  // Empty if the device's memory is the host's.
  virtual std::optional<uint64_t> free_device_bytes() const = 0;
  // 64-byte aligned. A CPU's memory is zeroed, and a GPU's is not; see allocate_zeros.
  virtual Memory allocate(size_t bytes) = 0;
  virtual void upload(const void* host, size_t bytes, void* device) = 0;
  virtual void download(const void* device, size_t bytes, void* host) = 0;
  // clear, the copies, accumulate and cast_shard are queued like a launch, and may return early.
  virtual void clear(void* device, size_t bytes) = 0;
  virtual void copy(const void* from, size_t bytes, void* to) = 0;
  virtual void copy_rows(const RowCopy& rows) = 0;
  virtual void accumulate(const kernels::Accumulation& work) = 0;
  virtual void cast_shard(const kernels::ShardCast& work, kernels::ShardPass pass) = 0;
  // Casts one FP8 parameter from its master, outside a step.
  virtual void cast(const kernels::CastWork& work) = 0;
  // Gets ready for products of matrices of up to `elements` each, so that those allocate nothing.
  // Throws ResourceError if they are native, and their library cannot be loaded.
  virtual void prepare_products(kernels::Gemm gemm, int64_t elements) = 0;
  // Both are queued like a launch.
  virtual void multiply(const kernels::MatrixProduct& work) = 0;
  virtual void cast_matrix(const kernels::MatrixCast& work, kernels::MatrixPass pass) = 0;
  // Queued too. The work's length must not be 0.
  virtual void sum_lines(const kernels::LineSums& work) = 0;
  // Throws InputError while the device's stream is being captured into a graph. The host computes
  // each step's lr, bias correction and random key, so a replay would reuse those of one step.
  virtual void refuse_graph_capture() const {}
  // Marks a span of time for a profiler, where the back end has one. Ranges nest.
  virtual void begin_range(const char* /*name*/) {}
  virtual void end_range() {}
  // Times the ranges between start_timing and stop_timing, which waits for them and returns them in
  // the order that they began. In between, only one thread may mark ranges.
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
