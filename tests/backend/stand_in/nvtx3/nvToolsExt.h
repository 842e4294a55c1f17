#pragma once

#include <cuda_runtime.h>

// NOLINTBEGIN(readability-identifier-naming): the names are NVTX's.
inline void nvtxRangePushA(const char* name) { optbench::stand_in::log_call(name); }
inline void nvtxRangePop() { optbench::stand_in::log_call("end"); }
// NOLINTEND(readability-identifier-naming)
