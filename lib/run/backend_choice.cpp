#include "lib/run/backend_choice.h"

#include <filesystem>

#include "lib/backend/cpu_backend.h"
#include "lib/backend/cuda_backend.h"

namespace optbench::run {
namespace {

const std::string& cuda_problem() {
  static const std::string problem = backend::cuda_status().problem;
  return problem;
}

}  // namespace

bool wants_gpu(const suite::CaseConfig& config) {
  return config.backend == "auto" ? config.isa.empty() && cuda_problem().empty()
                                  : config.backend == "cuda";
}

void choose_gpu(int index_on_host) {
  if (const int count = backend::cuda_device_count(); count > 0)
    backend::choose_cuda_device(index_on_host % count);
}

std::shared_ptr<backend::Backend> make_backend(const suite::CaseConfig& config) {
  return wants_gpu(config) ? backend::make_cuda_backend({.claims_threads = true})
                           : backend::make_cpu_backend({config.threads, config.isa});
}

std::string unused_gpu_note() {
  std::error_code ignored;
  const bool has_gpu = std::filesystem::exists("/dev/nvidiactl", ignored) ||
                       std::filesystem::exists("/proc/driver/nvidia", ignored);
  if (!has_gpu || cuda_problem().empty()) return {};
  return "this machine has an NVIDIA GPU, but --backend auto runs on the CPU: " + cuda_problem();
}

}  // namespace optbench::run
