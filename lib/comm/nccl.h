// Collectives on GPU memory. Implemented by nccl.cpp, or by no_nccl.cpp in a build without NCCL's
// header. libnccl is loaded on demand.
#pragma once

#include "lib/backend/cuda_backend.h"
#include "lib/comm/communicator.h"

namespace optbench::comm {

// Why NCCL cannot be loaded; empty if it can.
std::string nccl_problem();

// Collective. Connects the ranks of `bootstrap`, each on a GPU of its own, on the device and stream
// in `options`. `bootstrap` supplies host() and the timeout. Throws ResourceError on all ranks if
// any cannot load NCCL.
Group make_nccl_communicator(Group bootstrap, const backend::CudaOptions& options);

}  // namespace optbench::comm
