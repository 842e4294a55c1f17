// Public optimizer bugs, re-created by their mechanisms. No check knows of them.
#pragma once

#include <string>
#include <vector>

#include "lib/optim/distributed/gradient_finaliser.h"
#include "lib/optim/distributed/sharded_state.h"
#include "lib/subject/library_subject.h"
#include "lib/subject/scalar_subject.h"
#include "lib/subject/watched_group.h"

namespace optbench::subject {

// State that a fault's hooks share on one rank.
struct FaultMemory {
  int64_t steps = 0;
  double sum_of_squares = 0;
  int64_t tokens = 0;
};

// Hooks that plant a fault around the library, which has no switches for faults. Each may be null.
struct LibraryChanges {
  void (*set_up)(LibrarySetup& setup, const comm::Mesh& mesh) = nullptr;
  void (*launch)(kernels::TensorWork& work, int rank) = nullptr;
  void (*finalise)(optim::GradientFinaliser& gradients, FaultMemory& memory) = nullptr;
  void (*watch)(const Call& call, const std::function<void()>& proceed,
                FaultMemory& memory) = nullptr;
  void (*load)(optim::ShardedStateDict& state) = nullptr;
};

struct Fault {
  enum class Host : uint8_t { scalar, library, ranks };

  std::string name;  // such as "B07-decay-after-update"
  std::string mechanism;
  std::string report;  // the public bug report on GitHub, as "owner/repository#number"
  std::string check;   // the check that must fail
  ScalarChanges scalar = {};
  LibraryChanges library = {};
  Host host = Host::scalar;
  std::vector<Algorithm> rules = {};  // those that have what it spoils; empty if all have
};

// All faults, sorted by name.
const std::vector<Fault>& faults();

std::vector<Fault> arithmetic_faults();
std::vector<Fault> control_faults();
std::vector<Fault> library_faults();

std::shared_ptr<backend::Backend> with_changed_launches(std::shared_ptr<backend::Backend> backend,
                                                        const LibraryChanges& changes, int rank);

}  // namespace optbench::subject
