// What one rank needs before it can run a case.
#pragma once

#include "lib/run/run_options.h"
#include "lib/suite/case.h"

namespace optbench::suite {

// A rank's place among those of a group that share its host.
struct HostShare {
  int index = 0;
  int ranks = 1;
};

// Collective.
HostShare host_share(comm::Communicator& group);

struct RankSetup {
  std::shared_ptr<backend::Backend> backend;
  int threads = 1;
  bool uses_nccl = false;
  std::filesystem::path checkpoint_folder;
  std::shared_ptr<void> folder_owner;  // removes it
};

// Collective. A case that cannot run here is an InputError or a ResourceError on all ranks.
RankSetup set_up_rank(const Case& test, bool needs_folder, const RunOptions& options,
                      comm::Communicator& world);

}  // namespace optbench::suite
