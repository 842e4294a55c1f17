#include "lib/report/environment.h"

#include <fmt/chrono.h>
#include <fmt/format.h>
#include <sys/utsname.h>

#include "lib/backend/cpu_backend.h"
#include "lib/backend/cuda_backend.h"
#include "lib/core/host/host.h"
#include "lib/core/version.h"
#include "lib/report/run_key.h"

namespace optbench::report {

Document current_environment() {
  utsname system{};
  uname(&system);
  const backend::CudaStatus cuda = backend::cuda_status();
  Document gpu;
  if (cuda.problem.empty()) {
    const backend::Description found = backend::make_cuda_backend()->describe();
    gpu = fmt::format("{} ({})", found.device, found.isa);
  }
  return {{"optbench", version()},
          {"build", build_key()},
          {"time", fmt::format("{:%Y-%m-%dT%H:%M:%SZ}", fmt::gmtime(std::time(nullptr)))},
          {"compiler", OPTBENCH_COMPILER},
          {"system", fmt::format("{} {} {}", system.sysname, system.release, system.machine)},
          {"processor", processor_name()},
          {"cores", usable_cores()},
          {"isas", backend::cpu_isas()},
          {"cuda_build", text_or_null(cuda.build)},
          {"cuda_problem", text_or_null(cuda.problem)},
          {"gpu", gpu},
          {"mpi", nullptr},
          {"processes", 1}};
}

}  // namespace optbench::report
