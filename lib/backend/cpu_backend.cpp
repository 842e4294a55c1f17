#include "lib/backend/cpu_backend.h"

#include <fmt/format.h>

#include <algorithm>
#include <chrono>
#include <cstring>

#include "kernels/cpu/kernel_set.h"
#include "lib/backend/cpu_casts.h"
#include "lib/backend/cpu_lines.h"
#include "lib/backend/cpu_matrices.h"
#include "lib/backend/cpu_plan.h"
#include "lib/backend/range_log.h"
#include "lib/core/errors.h"
#include "lib/core/host/host.h"
#include "lib/core/host/thread_pool.h"
#include "lib/core/shape.h"
#include "lib/core/text.h"

namespace optbench::backend {
namespace {

const kernels::cpu::KernelSet& kernels_named(const std::string& isa) {
  for (const kernels::cpu::KernelSet& set : kernels::cpu::kernel_sets()) {
    if (isa.empty() || set.isa == isa) return set;
  }
  throw InputError(
      fmt::format("this processor does not run {}; {}", quote(isa), suggest(isa, cpu_isas())));
}

class HostClock {
 public:
  void mark(size_t index) {
    if (index >= marks_.size()) marks_.resize(index + 1);
    marks_[index] = std::chrono::steady_clock::now();
  }
  double seconds(size_t first, size_t last) const {
    return std::chrono::duration<double>(marks_[last] - marks_[first]).count();
  }

 private:
  std::vector<std::chrono::steady_clock::time_point> marks_;
};

class CpuBackend final : public Backend {
 public:
  explicit CpuBackend(const CpuOptions& options)
      : kernels_(kernels_named(options.isa)),
        pool_(options.threads > 0 ? options.threads : usable_cores()) {}

  Description describe() const override {
    static const size_t cache = cache_bytes();
    return {"cpu", processor_name(), kernels_.isa, "", cache};
  }
  std::optional<uint64_t> free_device_bytes() const override { return std::nullopt; }
  Memory allocate(size_t bytes) override { return allocate_host(bytes); }

  void upload(const void* host, size_t bytes, void* device) override {
    if (bytes > 0) std::memcpy(device, host, bytes);
  }

  void download(const void* device, size_t bytes, void* host) override {
    if (bytes > 0) std::memcpy(host, device, bytes);
  }

  void clear(void* device, size_t bytes) override {
    if (bytes > 0) std::memset(device, 0, bytes);
  }

  void copy(const void* from, size_t bytes, void* to) override { upload(from, bytes, to); }

  void copy_rows(const RowCopy& rows) override {
    for (size_t row = 0; row < rows.count; ++row)
      copy(static_cast<const std::byte*>(rows.from) + row * rows.from_pitch, rows.bytes,
           static_cast<std::byte*>(rows.to) + row * rows.to_pitch);
  }

  void accumulate(const kernels::Accumulation& work) override {
    constexpr int64_t kTask = 32768;
    pool_.for_each(static_cast<size_t>(ceil_div(work.length, kTask)), [&](size_t task, size_t) {
      const int64_t begin = static_cast<int64_t>(task) * kTask;
      const int64_t offset = begin * code_bytes(work.codec);
      kernels::Accumulation part = work;
      part.sums = static_cast<std::byte*>(work.sums) + offset;
      if (work.addends != nullptr)
        part.addends = static_cast<const std::byte*>(work.addends) + offset;
      part.length = std::min(kTask, work.length - begin);
      kernels_.accumulate(part);
    });
  }

  void cast_shard(const kernels::ShardCast& work, kernels::ShardPass pass) override {
    using kernels::ShardPass;
    if (pass == ShardPass::scale || pass == ShardPass::remember) {
      for (int64_t block = 0; block < work.blocks; ++block) scale_block(work, pass, block);
      return;
    }
    const int64_t width = block_columns(work.matrix.scaling);
    for (int64_t at = 0; at < work.length;) {
      const kernels::LogicalIndex place = locate(work.map, at);
      const int64_t column = place.index % work.matrix.columns;
      const int64_t end = at + std::min({work.length - at, place.contiguous,
                                         work.matrix.columns - column, width - column % width});
      uint32_t& bits = *block_at(work, place.index);
      if (pass == ShardPass::quantise) {
        kernels_.cast_run(work.matrix, at, end - at, kernels::float_of(bits));
      } else {
        bits = std::max(bits, kernels_.measure_run(work.matrix, at, end - at));
      }
      at = end;
    }
  }

  void cast(const kernels::CastWork& work) override { CpuCasts(kernels_, pool_, {work}).run({}); }

  void prepare_products(kernels::Gemm gemm, int64_t elements) override {
    matrices_.prepare(gemm, elements);
  }
  void multiply(const kernels::MatrixProduct& work) override { matrices_.multiply(work); }
  void cast_matrix(const kernels::MatrixCast& work, kernels::MatrixPass pass) override {
    matrices_.cast(work, pass);
  }
  void sum_lines(const kernels::LineSums& work) override { lines_.sum(work); }

  void begin_range(const char* name) override { ranges_.begin(name); }
  void end_range() override { ranges_.end(); }
  void start_timing() override { ranges_.start(); }
  std::vector<TimedRange> stop_timing() override { return ranges_.stop(); }

  std::unique_ptr<StepPlan> plan(std::vector<kernels::TensorWork> tensors,
                                 std::vector<kernels::CastWork> casts) override {
    return make_cpu_plan(*this, kernels_, pool_, std::move(tensors), std::move(casts));
  }

 private:
  const kernels::cpu::KernelSet& kernels_;
  ThreadPool pool_;
  CpuMatrices matrices_{kernels_, pool_};
  CpuLines lines_{kernels_, pool_};
  RangeLog<HostClock> ranges_;
};

}  // namespace

std::vector<std::string> cpu_isas() {
  std::vector<std::string> names;
  for (const kernels::cpu::KernelSet& set : kernels::cpu::kernel_sets()) names.push_back(set.isa);
  return names;
}

std::shared_ptr<Backend> make_cpu_backend(const CpuOptions& options) {
  return std::make_shared<CpuBackend>(options);
}

}  // namespace optbench::backend
