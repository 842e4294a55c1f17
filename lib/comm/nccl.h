// Collectives on GPU memory. Implemented by nccl.cpp, or by no_nccl.cpp in a build without NCCL's
// header. The library itself is loaded on demand.
#pragma once

#include "lib/backend/cuda_backend.h"
#include "lib/comm/communicator.h"

namespace optbench::comm {

// Why NCCL cannot be loaded; empty if it can.
std::string nccl_problem();

// The ranks of `bootstrap`, each on a GPU of its own, with the back end's device and stream. It is
// collective. `bootstrap` becomes its host side, and gives it its timeout. Throws ResourceError on
// all ranks if any cannot load NCCL.
Group make_nccl_communicator(Group bootstrap, const backend::CudaOptions& options);

}  // namespace optbench::comm
