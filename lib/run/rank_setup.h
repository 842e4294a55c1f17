// What one rank needs before it can run a case.
#pragma once

#include "lib/run/run_options.h"
#include "lib/suite/case.h"

namespace optbench::run {

// A rank's place among those of a group that share its host.
struct HostShare {
  int index = 0;
  int ranks = 1;
};

// Every rank of the group must call this.
HostShare host_share(comm::Communicator& group);

struct RankSetup {
  std::shared_ptr<backend::Backend> backend;
  int threads = 1;
  subject::Copies copies = subject::Copies::none;  // the same on all ranks
  bool uses_nccl = false;
  std::filesystem::path checkpoint_folder;
  std::shared_ptr<void> folder_owner;  // the folder is removed when this is released
};

// Every rank of `world` must call this. If the case cannot run here, all of them throw InputError
// or ResourceError. With `needs_folder`, it makes a checkpoint folder that all the ranks can see.
RankSetup set_up_rank(const Case& test, bool needs_folder, const RunOptions& options,
                      comm::Communicator& world);

}  // namespace optbench::run
