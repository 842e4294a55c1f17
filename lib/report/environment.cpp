#include "lib/report/environment.h"

#include <fmt/chrono.h>
#include <fmt/format.h>
#include <fmt/ranges.h>
#include <sys/utsname.h>

#include "lib/backend/cpu_backend.h"
#include "lib/backend/cuda_backend.h"
#include "lib/comm/mpi.h"
#include "lib/comm/nccl.h"
#include "lib/core/host/host.h"
#include "lib/core/text.h"
#include "lib/core/version.h"

namespace optbench::report {

Environment current_environment() {
  utsname system{};
  uname(&system);
  const backend::CudaStatus cuda = backend::cuda_status();
  Environment environment{
      .version = std::string(version()),
      .compiler = OPTBENCH_COMPILER,
      .system = fmt::format("{} {} {}", system.sysname, system.release, system.machine),
      .processor = processor_name(),
      .cores = usable_cores(),
      .free_memory = available_memory(),
      .isas = backend::cpu_isas(),
      .cuda_build = cuda.build,
      .cuda_problem = cuda.problem,
      .gpu = {},
      .time = fmt::format("{:%Y-%m-%dT%H:%M:%SZ}", fmt::gmtime(std::time(nullptr)))};
  if (cuda.problem.empty()) {
    const backend::Description gpu = backend::make_cuda_backend()->describe();
    environment.gpu = fmt::format("{} ({})", gpu.device, gpu.isa);
  }
  return environment;
}

void print_environment(const Environment& environment, std::ostream& out) {
  const auto line = [&](std::string_view name, const std::string& value) {
    out << fmt::format("{:<12}{}\n", name, printable(value));
  };
  line("optbench", environment.version);
  line("compiler", environment.compiler);
  line("system", environment.system);
  line("processor", environment.processor);
  line("threads", std::to_string(environment.cores));
  line("isa", fmt::format("{}", fmt::join(environment.isas, ", ")));
  line("memory", with_byte_unit(static_cast<double>(environment.free_memory)) + " free");
  line("cuda build", environment.cuda_build.empty() ? "none (CPU-only)" : environment.cuda_build);
  line("gpu", environment.gpu.empty() ? "none: " + environment.cuda_problem : environment.gpu);
  for (const auto& [name, problem] :
       {std::pair{"mpi", comm::mpi_problem()}, {"nccl", comm::nccl_problem()}})
    line(name, problem.empty() ? "available" : "none: " + problem);
}

}  // namespace optbench::report
