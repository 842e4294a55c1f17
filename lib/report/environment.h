#pragma once

#include <cstdint>
#include <ostream>
#include <string>
#include <vector>

namespace optbench::report {

// This build, on this machine.
struct Environment {
  std::string version;
  std::string compiler;
  std::string system;
  std::string processor;
  int cores = 0;
  uint64_t free_memory = 0;
  std::vector<std::string> isas;
  std::string cuda_build;    // empty in a CPU-only build
  std::string cuda_problem;  // empty if there is a usable GPU
  std::string gpu;
  std::string time;      // UTC, ISO 8601
  std::string mpi = {};  // the library, in a job
  int processes = 1;
};

Environment current_environment();

void print_environment(const Environment& environment, std::ostream& out);

}  // namespace optbench::report
