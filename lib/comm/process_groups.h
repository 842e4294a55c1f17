// The groups that a distributed optimizer works over: a mesh's, or a caller's own.
#pragma once

#include <optional>

#include "lib/comm/communicator.h"
#include "lib/comm/mesh.h"

namespace optbench::comm {

// A member that was never set is absent. One set to null is explicitly none, and is then made from
// the mesh if it is needed.
struct GroupCollection {
  std::optional<Group> dp;
  std::optional<Group> dp_cp;  // without cp, dp stands for it
  std::optional<Group> expt_dp;
  std::optional<Group> mp;
  std::optional<Group> tp_ep_pp;
  // These may be absent.
  std::optional<Group> tp;
  std::optional<Group> cp;
  std::optional<Group> pp;
};

struct GroupOptions {
  std::optional<GroupCollection> collection = std::nullopt;
  // Megatron's switch. Every communicator here has a host side, so it changes nothing; but with a
  // collection it is refused, as it is there.
  bool use_gloo_process_groups = false;
};

struct ProcessGroups {
  Mesh mesh;
  Group world;
  Group tp;
  Group dp_cp;
  Group expt_dp;
  Group embedding;  // the first and last stage; null on the others, and with one stage
  int stage = 0;
};

// It is collective over the world. Throws InputError, in Megatron's order, for a collection that
// lacks a group; and for a group or a world whose size is not the mesh's.
ProcessGroups make_process_groups(const Group& world, const Mesh& mesh,
                                  const GroupOptions& options = {});

}  // namespace optbench::comm
