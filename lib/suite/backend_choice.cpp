#include "lib/suite/backend_choice.h"

#include <filesystem>

#include "lib/backend/cpu_backend.h"
#include "lib/backend/cuda_backend.h"

namespace optbench::suite {
namespace {

const std::string& cuda_problem() {
  static const std::string problem = backend::cuda_status().problem;
  return problem;
}

}  // namespace

std::shared_ptr<backend::Backend> make_backend(const CaseConfig& config) {
  const bool wants_gpu = config.backend == "auto" ? config.isa.empty() && cuda_problem().empty()
                                                  : config.backend == "cuda";
  return wants_gpu ? backend::make_cuda_backend()
                   : backend::make_cpu_backend({config.threads, config.isa});
}

std::string unused_gpu_note() {
  std::error_code ignored;
  const bool has_gpu = std::filesystem::exists("/dev/nvidiactl", ignored) ||
                       std::filesystem::exists("/proc/driver/nvidia", ignored);
  if (!has_gpu || cuda_problem().empty()) return {};
  return "this machine has an NVIDIA GPU, but --backend auto runs on the CPU: " + cuda_problem();
}

}  // namespace optbench::suite
