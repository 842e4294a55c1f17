#include <cstdlib>

#include "lib/backend/cpu_backend.h"
#include "lib/backend/cuda_backend.h"
#include "tests/backend/targets.h"

namespace optbench::test {

std::vector<Target> targets() {
  std::vector<Target> all;
  for (const std::string& isa : backend::cpu_isas()) {
    all.push_back({isa, [isa] { return backend::make_cpu_backend({3, isa}); }});
  }
  all.push_back({"gpu", [] {
                   // The GPU kit sets this, so that a missing GPU is a failure and not a skip.
                   const bool required = std::getenv("OPTBENCH_REQUIRE_GPU") != nullptr;
                   return required || backend::cuda_status().problem.empty()
                              ? backend::make_cuda_backend()
                              : nullptr;
                 }});
  return all;
}

}  // namespace optbench::test
