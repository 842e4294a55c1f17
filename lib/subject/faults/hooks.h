// The places at which a fault can be planted around the library, which has no switches for faults.
#pragma once

#include <functional>
#include <memory>

#include "lib/comm/mesh.h"
#include "lib/optim/distributed/gradient_finaliser.h"
#include "lib/optim/distributed/sharded_state.h"
#include "lib/subject/library_subject.h"

namespace optbench::subject {

// Each hook may be empty. A hook changes what the optimizer is given, never what the checks use.
struct FaultHooks {
  std::function<std::shared_ptr<backend::Backend>(std::shared_ptr<backend::Backend>)> wrap_backend =
      {};
  std::function<void(LibrarySetup&, const comm::Mesh&)> change_setup = {};
  // Only in a case with no ranks.
  std::function<std::unique_ptr<Subject>(std::unique_ptr<Subject>)> wrap_subject = {};
  // The rest are only for a case with ranks.
  std::function<comm::Group(comm::Group)> wrap_world = {};
  std::function<void(optim::GradientFinaliser&)> finalize_gradients = {};
  std::function<void(optim::ShardedStateDict&)> change_checkpoint = {};
};

}  // namespace optbench::subject
