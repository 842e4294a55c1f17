#include "lib/optim/distributed/sharded_transfer.h"

#include <algorithm>
#include <set>

#include "lib/comm/host_values.h"
#include "lib/core/errors.h"
#include "lib/optim/distributed/reshard.h"
#include "lib/optim/saved_state.h"
#include "lib/optim/state_arrays.h"

namespace optbench::optim {
namespace {

using PiecesByName = std::map<std::string, std::vector<const SavedPiece*>>;

int model_rank_of(const RankBuffers& rank) {
  return rank.position.tp + rank.groups.mesh.tp * rank.position.stage;
}

// A group member's piece of a parameter, with arrays of zeros.
SavedPiece blank_piece(const RankBuffers& rank, size_t parameter, int member) {
  const Storage& storage = rank.storages[parameter];
  SavedPiece saved{rank.parameters[parameter].name, rank.parameters[parameter].shape,
                   rank.layout.piece(parameter, member),
                   keeps_state_blocks(rank.layout.places[parameter].shard, storage),
                   model_rank_of(rank)};
  for (const ArraySpec& array : arrays_of(storage, saved.shape, saved.piece.length))
    saved.arrays[array.key] = {array.dtype, {array.length}, std::vector<std::byte>(array.bytes())};
  return saved;
}

void add_messages(int peer, SavedPiece& saved, std::vector<comm::Message>& messages) {
  for (auto& entry : saved.arrays)
    messages.push_back({peer, entry.second.bytes.data(), entry.second.bytes.size()});
}

SavedPiece own_piece(const RankBuffers& rank, const ManagedTensor& tensor, size_t parameter) {
  SavedPiece saved = blank_piece(rank, parameter, rank.member_for(parameter));
  for (const ArraySpec& array : arrays_of(tensor.storage, saved.shape, saved.piece.length)) {
    std::vector<std::byte>& bytes = saved.arrays.at(array.key).bytes;
    if (const void* data = address_of(tensor, array))
      rank.backend->download(data, bytes.size(), bytes.data());
  }
  return saved;
}

// Gives the group's pieces to its first member, and none to the others.
std::vector<SavedPiece> gather(const RankBuffers& rank, size_t parameter, SavedPiece own) {
  comm::Communicator& group = rank.group_of(rank.layout.buffer_of(parameter)).host();
  std::vector<SavedPiece> pieces;
  pieces.push_back(std::move(own));
  std::vector<comm::Message> sends;
  std::vector<comm::Message> receives;
  if (rank.layout.sharded) {
    if (group.rank() != 0) add_messages(0, pieces.front(), sends);
    pieces.reserve(group.rank() == 0 ? static_cast<size_t>(group.size()) : 0);
    for (int member = 1; group.rank() == 0 && member < group.size(); ++member)
      add_messages(member, pieces.emplace_back(blank_piece(rank, parameter, member)), receives);
    group.exchange("the gather of state", sends, receives);
  }
  if (group.rank() != 0) pieces.clear();
  return pieces;
}

// The first member passes every member's piece, or a single one if the state is not sharded.
SavedPiece scatter(const RankBuffers& rank, size_t parameter, std::vector<SavedPiece> pieces) {
  comm::Communicator& group = rank.group_of(rank.layout.buffer_of(parameter)).host();
  std::vector<comm::Message> sends;
  std::vector<comm::Message> receives;
  if (group.rank() != 0)
    add_messages(0, pieces.emplace_back(blank_piece(rank, parameter, group.rank())), receives);
  for (int member = 1; group.rank() == 0 && member < group.size(); ++member)
    add_messages(member, pieces[rank.layout.sharded ? static_cast<size_t>(member) : 0], sends);
  group.exchange("the scatter of state", sends, receives);
  return std::move(pieces.front());
}

// The range [first, end) of group members whose pieces this rank assembles.
std::pair<int, int> members_to_assemble(const RankBuffers& rank, size_t parameter,
                                        ShardingType type) {
  const int own = rank.member_for(parameter);
  if (type == ShardingType::fully_sharded_model_space) return {own, own + 1};
  if (own != 0) return {0, 0};
  return {0, rank.layout.sharded ? rank.layout.buffer_of(parameter).members : 1};
}

PiecesByName readable_pieces(const RankBuffers& rank, const ShardedStateDict& state) {
  PiecesByName pieces;
  for (const SavedPiece& saved : state.pieces) {
    if (state.type == ShardingType::fully_sharded_model_space ||
        saved.model_rank == model_rank_of(rank))
      pieces[saved.name].push_back(&saved);
  }
  return pieces;
}

std::vector<const SavedPiece*> sources_of(const Storage& storage, const Piece& wanted,
                                          const std::vector<const SavedPiece*>& all) {
  std::vector<const SavedPiece*> sources;
  std::copy_if(all.begin(), all.end(), std::back_inserter(sources),
               [&](const SavedPiece* saved) { return may_overlap(saved->piece, wanted); });
  if (sources.empty() && !all.empty() && storage.fp8.scaling == Fp8Scaling::delayed)
    sources.push_back(all.front());
  return sources;
}

Progress own_progress(const RankBuffers& rank, const Progress& all) {
  Progress own = all;
  own.tensors.clear();
  for (const Parameter& parameter : rank.parameters) {
    if (const auto found = all.tensors.find(parameter.name); found != all.tensors.end())
      own.tensors.insert(*found);
  }
  return own;
}

}  // namespace

ShardedStateDict collect_state(const RankBuffers& rank, const Engine& engine, ShardingType type) {
  comm::all_or_none(*rank.groups.world, "the start of a save", [&] { engine.require_saveable(); });
  ShardedStateDict state{type, rank.groups.mesh, progress_of(engine), {}};
  for (size_t index = 0; index < rank.parameters.size(); ++index) {
    SavedPiece own = own_piece(rank, *engine.tensors[index], index);
    if (type == ShardingType::fully_sharded_model_space) {
      own.is_replica = !rank.is_counted(index);
      state.pieces.push_back(std::move(own));
      continue;
    }
    for (SavedPiece& saved : gather(rank, index, std::move(own)))
      state.pieces.push_back(std::move(saved));
  }
  return state;
}

void distribute_state(const RankBuffers& rank, Engine& engine, const ShardedStateDict& state) {
  const Progress progress = own_progress(rank, state.progress);
  const std::vector<ShardingType> types =
      comm::gather_values(*rank.groups.world, "the start of a load", state.type);
  std::vector<std::vector<SavedPiece>> assembled(rank.parameters.size());
  comm::all_or_none(*rank.groups.world, "the check of saved state", [&] {
    if (state.type != types.front())
      throw InputError("its state has another sharding type than rank 0's");
    require_reshardable(state.type, state.mesh, rank.groups.mesh);
    require_fitting(engine, progress);
    PiecesByName pieces = readable_pieces(rank, state);
    for (size_t index = 0; index < assembled.size(); ++index) {
      const auto [first, end] = members_to_assemble(rank, index, state.type);
      for (int member = first; member < end; ++member) {
        SavedPiece& wanted = assembled[index].emplace_back(blank_piece(rank, index, member));
        assemble(rank.storages[index],
                 sources_of(rank.storages[index], wanted.piece, pieces[wanted.name]), wanted);
      }
    }
  });
  for (size_t index = 0; index < assembled.size(); ++index) {
    const SavedPiece own = state.type == ShardingType::fully_sharded_model_space
                               ? std::move(assembled[index].front())
                               : scatter(rank, index, std::move(assembled[index]));
    for (const ArraySpec& array : arrays_of(rank.storages[index], own.shape, own.piece.length)) {
      const std::vector<std::byte>& bytes = own.arrays.at(array.key).bytes;
      if (void* data = address_of(*engine.tensors[index], array))
        rank.backend->upload(bytes.data(), bytes.size(), data);
    }
  }
  adopt_progress(engine, progress);
}

void keep_needed(const RankBuffers& rank, ShardedStateDict& state) {
  std::set<const SavedPiece*> needed;
  PiecesByName pieces = readable_pieces(rank, state);
  for (size_t index = 0; index < rank.parameters.size(); ++index) {
    const auto [first, end] = members_to_assemble(rank, index, state.type);
    for (int member = first; member < end; ++member) {
      const std::vector<const SavedPiece*> sources =
          sources_of(rank.storages[index], rank.layout.piece(index, member),
                     pieces[rank.parameters[index].name]);
      needed.insert(sources.begin(), sources.end());
    }
  }
  std::erase_if(state.pieces, [&](const SavedPiece& saved) { return !needed.contains(&saved); });
  state.progress = own_progress(rank, state.progress);
}

}  // namespace optbench::optim
