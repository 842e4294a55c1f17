#include "lib/backend/cpu_backend.h"

#include <fmt/format.h>

#include <cstring>

#include "kernels/cpu/kernel_set.h"
#include "lib/backend/cpu_casts.h"
#include "lib/backend/cpu_plan.h"
#include "lib/backend/cpu_shards.h"
#include "lib/core/errors.h"
#include "lib/core/host.h"
#include "lib/core/text.h"
#include "lib/core/thread_pool.h"

namespace optbench::backend {
namespace {

const kernels::cpu::KernelSet& kernels_named(const std::string& isa) {
  for (const kernels::cpu::KernelSet& set : kernels::cpu::kernel_sets()) {
    if (isa.empty() || set.isa == isa) return set;
  }
  throw InputError(
      fmt::format("this processor does not run {}; {}", quote(isa), suggest(isa, cpu_isas())));
}

class CpuBackend final : public Backend {
 public:
  explicit CpuBackend(const CpuOptions& options)
      : kernels_(kernels_named(options.isa)),
        pool_(options.threads > 0 ? options.threads : usable_cores()) {}

  Description describe() const override { return {"cpu", processor_name(), kernels_.isa}; }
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
  void accumulate(const kernels::Accumulation& work) override {
    accumulate_on_cpu(kernels_, pool_, work);
  }
  void cast_shard(const kernels::ShardCast& work, kernels::ShardPass pass) override {
    cast_shard_on_cpu(work, pass);
  }

  void cast(const kernels::CastWork& work) override { CpuCasts(kernels_, pool_, {work}).run({}); }

  std::unique_ptr<StepPlan> plan(std::vector<kernels::TensorWork> tensors,
                                 std::vector<kernels::CastWork> casts) override {
    return make_cpu_plan(kernels_, pool_, std::move(tensors), std::move(casts));
  }

 private:
  const kernels::cpu::KernelSet& kernels_;
  ThreadPool pool_;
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
