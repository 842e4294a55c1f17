// Ranks as the processes of an MPI job. The code that calls MPI is a module of its own, loaded on
// demand, so the library starts on a host with no MPI.
#pragma once

#include <optional>

#include "lib/comm/timeout_budget.h"

namespace optbench::comm {

// What mpirun, mpiexec or srun told this process.
struct Launch {
  std::string launcher;
  int ranks = 0;  // 0: the launcher did not say
};

// Empty if no launcher started this process, or in a Slurm step of one task.
std::optional<Launch> detect_launch();

class MpiJob {
 public:
  virtual ~MpiJob() = default;

  virtual Group world() const = 0;
  virtual std::string library() const = 0;
  // Every rank must call finish last. After a RankError it aborts the job and does not return; the
  // other ranks pause first, so that rank 0 can choose the job's exit status.
  virtual void finish(int status) = 0;
};

// Initialises MPI unless the caller has. Throws ResourceError if it cannot be loaded, or if it
// does not see the ranks that the launcher started.
std::unique_ptr<MpiJob> start_mpi(Seconds timeout = kDefaultTimeout);

// Why the MPI module cannot be loaded; empty if it can.
std::string mpi_problem();

// The module's one entry point.
extern "C" MpiJob* optbench_start_mpi(double timeout_seconds);

}  // namespace optbench::comm
