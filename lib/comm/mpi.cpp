#include "lib/comm/mpi.h"

#include <dlfcn.h>
#include <fmt/format.h>

#include <cstdlib>
#include <filesystem>

#include "lib/comm/mesh.h"
#include "lib/core/errors.h"
#include "lib/core/host/installation.h"
#include "lib/core/text.h"

namespace optbench::comm {
namespace {

std::optional<int> count_in(const char* variable) {
  const char* text = std::getenv(variable);
  const std::optional<uint64_t> count = text == nullptr ? std::nullopt : parse_unsigned(text);
  if (!count) return std::nullopt;
  return static_cast<int>(std::min<uint64_t>(*count, kMaxRanks + 1));
}

// The module lies beside this library, and is never unloaded.
decltype(&optbench_start_mpi) load_module() {
  const std::filesystem::path path = library_file().parent_path() / "liboptbench_mpi.so";
  std::error_code ignored;
  if (!std::filesystem::exists(path, ignored))
    throw ResourceError("this build has no MPI module; install MPI's headers and build again");
  // RTLD_GLOBAL, because Open MPI's plugins look for MPI's symbols in the global scope.
  void* module = dlopen(path.c_str(), RTLD_NOW | RTLD_GLOBAL);
  void* entry = module == nullptr ? nullptr : dlsym(module, "optbench_start_mpi");
  if (entry == nullptr) throw ResourceError(fmt::format("cannot load MPI: {}", dlerror()));
  return reinterpret_cast<decltype(&optbench_start_mpi)>(entry);
}

}  // namespace

std::optional<Launch> detect_launch() {
  if (const std::optional<int> ranks = count_in("OMPI_COMM_WORLD_SIZE"))
    return Launch{"mpirun", *ranks};
  // A batch script's own shell has Slurm's job variables, but only srun sets the step's.
  const std::optional<int> tasks = count_in("SLURM_STEP_NUM_TASKS");
  const std::optional<int> processes = count_in("PMI_SIZE");
  if (processes && processes != tasks) return Launch{"mpiexec", *processes};
  if (tasks) return *tasks > 1 ? std::optional(Launch{"srun", *tasks}) : std::nullopt;
  if (count_in("PMIX_RANK")) return Launch{"a PMIx launcher", 0};
  return std::nullopt;
}

std::unique_ptr<MpiJob> start_mpi(Seconds timeout) {
  std::unique_ptr<MpiJob> job(load_module()(timeout.count()));
  const std::optional<Launch> launch = detect_launch();
  if (launch && launch->ranks > 0 && launch->ranks != job->world()->size()) {
    const std::string cause = fmt::format(
        "{} started {} ranks, but {} sees {}; use that MPI's own mpirun, or srun with the --mpi "
        "that it was built for",
        launch->launcher, launch->ranks, job->library(), job->world()->size());
    job->finish(0);
    throw ResourceError(cause);
  }
  return job;
}

std::string mpi_problem() { return resource_problem(load_module); }

}  // namespace optbench::comm
