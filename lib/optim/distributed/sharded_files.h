// A sharded state dict as a folder; sharded_files.cpp describes it.
#pragma once

#include <filesystem>
#include <set>

#include "lib/comm/communicator.h"
#include "lib/core/io/safetensors.h"
#include "lib/optim/distributed/sharded_state.h"

namespace optbench::optim {

inline constexpr const char* kShardedManifest = "checkpoint.json";

// Writing and reading are collective.
void write_sharded_checkpoint(comm::Communicator& world, const ShardedStateDict& state,
                              const std::filesystem::path& folder);

// `choose` is given the list of all pieces and parameters, before any array is read, and removes
// those that this rank does not need. Throws InputError if no rank keeps a parameter.
ShardedStateDict read_sharded_checkpoint(comm::Communicator& world,
                                         const std::filesystem::path& folder,
                                         const std::function<void(ShardedStateDict&)>& choose);

// A piece whose arrays are left in their file.
struct StoredPiece {
  SavedPiece saved;
  std::filesystem::path file;
  std::map<std::string, StoredTensor> arrays;
};

struct ShardedListing {
  comm::Mesh mesh;
  Progress progress;
  std::vector<StoredPiece> pieces;
  std::set<std::filesystem::path>
      absent;  // files that the manifest lists; their pieces are left out
};

// Whether the folder has a manifest and a folder of shards, in whatever condition.
bool is_sharded_checkpoint(const std::filesystem::path& folder);

// Verifies every piece's checksum, and holds none in memory. Throws InputError or Json::exception.
ShardedListing list_sharded_checkpoint(const std::filesystem::path& folder);

}  // namespace optbench::optim
