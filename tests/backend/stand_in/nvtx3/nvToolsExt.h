#pragma once

#include <cuda_runtime.h>

// NOLINTBEGIN(readability-identifier-naming): the names are NVTX's.
inline void nvtxRangePushA(const char* name) { optbench::stand_in::call_log().emplace_back(name); }
inline void nvtxRangePop() { optbench::stand_in::call_log().emplace_back("end"); }
// NOLINTEND(readability-identifier-naming)
