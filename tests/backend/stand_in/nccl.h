// Just enough of NCCL to test the communicator on the CUDA stand-in. It moves the data, and
// enforces the rules that NCCL documents; it says nothing about NCCL's own behaviour or speed.
#pragma once

#include <cuda_runtime.h>

#include <string>
#include <vector>

// The names are NCCL's.
// NOLINTBEGIN(readability-identifier-naming)
enum ncclResult_t { ncclSuccess, ncclInvalidUsage, ncclRemoteError, ncclInProgress };
enum ncclDataType_t { ncclUint8, ncclUint32, ncclFloat16, ncclBfloat16, ncclFloat32 };
enum ncclRedOp_t { ncclSum, ncclMax };
using ncclComm_t = struct ncclComm*;

struct ncclUniqueId {
  int number;
};

struct ncclConfig_t {
  int blocking;
};

#define NCCL_CONFIG_INITIALIZER \
  { 1 }
#define NCCL_SPLIT_NOCOLOR (-1)

ncclResult_t ncclGetVersion(int* version);
const char* ncclGetErrorString(ncclResult_t result);
ncclResult_t ncclGetUniqueId(ncclUniqueId* id);
ncclResult_t ncclCommInitRankConfig(ncclComm_t* comm, int ranks, ncclUniqueId id, int rank,
                                    ncclConfig_t* config);
ncclResult_t ncclCommSplit(ncclComm_t comm, int color, int key, ncclComm_t* part,
                           ncclConfig_t* config);
ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* state);
ncclResult_t ncclCommFinalize(ncclComm_t comm);
ncclResult_t ncclCommDestroy(ncclComm_t comm);
ncclResult_t ncclCommAbort(ncclComm_t comm);
ncclResult_t ncclGroupStart();
ncclResult_t ncclGroupEnd();
ncclResult_t ncclSend(const void* data, size_t count, ncclDataType_t type, int peer,
                      ncclComm_t comm, cudaStream_t stream);
ncclResult_t ncclRecv(void* data, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream);
ncclResult_t ncclAllGather(const void* from, void* to, size_t count, ncclDataType_t type,
                           ncclComm_t comm, cudaStream_t stream);
ncclResult_t ncclReduceScatter(const void* from, void* to, size_t count, ncclDataType_t type,
                               ncclRedOp_t operation, ncclComm_t comm, cudaStream_t stream);
ncclResult_t ncclAllReduce(const void* from, void* to, size_t count, ncclDataType_t type,
                           ncclRedOp_t operation, ncclComm_t comm, cudaStream_t stream);
// NOLINTEND(readability-identifier-naming)

namespace optbench::stand_in {

struct NcclRecord {
  std::vector<std::string> broken_rules;
  int alive = 0;  // communicators
  int aborted = 0;
  int operations = 0;
};

// Since the last call.
NcclRecord take_nccl_record();

// This thread's next operation is accepted, never ends, and shows as an asynchronous error.
void break_next_nccl_operation();

}  // namespace optbench::stand_in
