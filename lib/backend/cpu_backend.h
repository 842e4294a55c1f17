#pragma once

#include <memory>
#include <string>
#include <vector>

#include "lib/backend/backend.h"

namespace optbench::backend {

struct CpuOptions {
  int threads = 0;  // 0: all usable cores
  std::string isa;  // empty: the best that the processor runs
};

// The instruction sets that this processor can run, best first.
std::vector<std::string> cpu_isas();

// Throws InputError for an instruction set that cpu_isas() does not list.
std::shared_ptr<Backend> make_cpu_backend(const CpuOptions& options = {});

}  // namespace optbench::backend
