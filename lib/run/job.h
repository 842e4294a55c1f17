// The processes that a launcher started, as one run.
#pragma once

#include <memory>

#include "lib/comm/mpi.h"
#include "lib/run/run_options.h"
#include "lib/suite/selection.h"

namespace optbench::suite {

// `choice` is auto, threads, mpi or nccl. Null if the ranks are to be threads. Sets the options'
// communicator, from their timeout.
std::unique_ptr<comm::MpiJob> start_job(const std::string& choice, RunOptions& options);

// Collective. Throws InputError on all ranks if their files gave them different cases.
void require_same_cases(comm::Communicator& job, const Selection& selection);

}  // namespace optbench::suite
