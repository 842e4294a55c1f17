// The processes that a launcher started, as one run.
#pragma once

#include <memory>

#include "lib/comm/mpi.h"
#include "lib/run/run_options.h"
#include "lib/suite/selection.h"

namespace optbench::run {

// Starts MPI if --comm, whose value is `choice`, calls for it, and puts its communicator and the
// use of NCCL into the options. Gives null if the ranks are to be threads.
std::unique_ptr<comm::MpiJob> start_ranks(const std::string& choice, RunOptions& options);

// Collective. Throws InputError on all ranks if their files gave them different cases.
void require_same_cases(comm::Communicator& job, const suite::Selection& selection);

}  // namespace optbench::run
