// The NCCL functions that optbench calls, looked up in libnccl at run time.
#pragma once

#include <nccl.h>

#define OPTBENCH_NCCL_FUNCTIONS(X) \
  X(ncclGetVersion)                \
  X(ncclGetErrorString)            \
  X(ncclGetUniqueId)               \
  X(ncclCommInitRankConfig)        \
  X(ncclCommSplit)                 \
  X(ncclCommGetAsyncError)         \
  X(ncclCommFinalize)              \
  X(ncclCommDestroy)               \
  X(ncclCommAbort)                 \
  X(ncclGroupStart)                \
  X(ncclGroupEnd)                  \
  X(ncclSend)                      \
  X(ncclRecv)                      \
  X(ncclAllGather)                 \
  X(ncclReduceScatter)             \
  X(ncclAllReduce)

namespace optbench::comm {

struct NcclFunctions {
// NOLINTNEXTLINE(bugprone-macro-parentheses): it declares a name
#define OPTBENCH_DECLARE(name) decltype(&::name) name = nullptr;
  OPTBENCH_NCCL_FUNCTIONS(OPTBENCH_DECLARE)
#undef OPTBENCH_DECLARE
};

// Throws ResourceError if the library is missing or too old.
const NcclFunctions& nccl_functions();

}  // namespace optbench::comm
