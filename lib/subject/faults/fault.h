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

// What one rank's changes tell each other.
struct FaultMemory {
  int64_t steps = 0;
  double sum_of_squares = 0;
  int64_t tokens = 0;
};

// Wrappers around the library, which has no switches for them. Each may be null.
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

  std::string name;  // as "B07-decay-after-update"
  std::string mechanism;
  std::string report;  // as "owner/repository#number", on GitHub
  std::string check;   // the one that must fail
  ScalarChanges scalar = {};
  LibraryChanges library = {};
  Host host = Host::scalar;
};

// By name.
const std::vector<Fault>& faults();

std::vector<Fault> arithmetic_faults();
std::vector<Fault> control_faults();
std::vector<Fault> library_faults();

std::shared_ptr<backend::Backend> with_changed_launches(std::shared_ptr<backend::Backend> backend,
                                                        const LibraryChanges& changes, int rank);

}  // namespace optbench::subject
