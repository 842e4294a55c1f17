// A distributed optimizer's state, as pieces of the logical tensors.
#pragma once

#include <string_view>

#include "lib/comm/mesh.h"
#include "lib/core/tensor_shard.h"
#include "lib/optim/state_dict.h"

namespace optbench::optim {

enum class ShardingType : uint8_t {
  // Each rank keeps its own pieces. Any layout can load them.
  fully_sharded_model_space,
  // The first rank of each data-parallel group gathers the group's pieces, and scatters them on
  // loading. It reads no other group's, so only dp and cp may change.
  dp_zero_gather_scatter,
};

std::string_view name_of(ShardingType type);

struct SavedPiece {
  std::string name;
  Shape shape;  // the logical tensor's
  Piece piece;
  bool keeps_blocks = true;  // its state's blocks are the logical tensor's
  int model_rank = 0;        // its writer's index over tp x pp
  bool is_replica = false;   // another rank has these values too, and writes them
  // As "exp_avg" and "exp_avg.scales"; arrays_of lists them.
  std::map<std::string, RawArray> arrays = {};
};

struct ShardedStateDict {
  ShardingType type = ShardingType::fully_sharded_model_space;
  comm::Mesh mesh;
  Progress progress;
  std::vector<SavedPiece> pieces;
};

// Throws InputError, with the reason, if state that was saved under one mesh cannot go to another.
void require_reshardable(ShardingType type, const comm::Mesh& saved, const comm::Mesh& loading);

}  // namespace optbench::optim
