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
  // loading. It reads no other group's pieces, so only dp and cp may change.
  dp_zero_gather_scatter,
};

std::string_view name_of(ShardingType type);

struct SavedPiece {
  std::string name;
  Shape shape;  // of the logical tensor
  Piece piece;
  bool keeps_blocks = true;  // the blocks of its scaled state are blocks of the logical tensor
  int model_rank = 0;        // the saving rank's index over tp x pp
  bool is_replica = false;   // another rank has these values too, and writes them
  // Keyed by names such as "exp_avg" and "exp_avg.scales", which arrays_of lists.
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
