#include "lib/comm/nccl.h"
#include "lib/core/errors.h"

namespace optbench::comm {

std::string nccl_problem() { return "this build was made without NCCL's header"; }

// NOLINTNEXTLINE(performance-unnecessary-value-param): nccl.cpp keeps it
Group make_nccl_communicator(Group /*bootstrap*/, const backend::CudaOptions& /*options*/) {
  throw ResourceError("cannot use NCCL: " + nccl_problem());
}

}  // namespace optbench::comm
