// The groups that a distributed optimizer works over: a mesh's, or a caller's own.
#pragma once

#include <optional>

#include "lib/comm/communicator.h"
#include "lib/comm/mesh.h"

namespace optbench::comm {

// A required group that was never set fails validation. A group that is set to null passes, and
// optbench creates it from the mesh if it is needed.
struct GroupCollection {
  std::optional<Group> dp;
  std::optional<Group> dp_cp;  // required only if cp > 1; otherwise dp serves as dp_cp
  std::optional<Group> expt_dp;
  std::optional<Group> mp;
  std::optional<Group> tp_ep_pp;
  // tp, cp and pp are optional.
  std::optional<Group> tp;
  std::optional<Group> cp;
  std::optional<Group> pp;
};

struct GroupOptions {
  std::optional<GroupCollection> collection = std::nullopt;
  // Accepted for compatibility with Megatron, and without effect, since every communicator here has
  // a host side. As in Megatron, it cannot be combined with a collection.
  bool use_gloo_process_groups = false;
};

struct ProcessGroups {
  Mesh mesh;
  Group world;
  Group tp;
  Group dp_cp;
  Group expt_dp;
  Group embedding;  // the first and last stage; null on other stages, and if pp is 1
  int stage = 0;
};

// Collective over the world. Throws InputError if the collection lacks a required group (checked in
// Megatron's order), or if the size of a group or of the world does not match the mesh.
ProcessGroups make_process_groups(const Group& world, const Mesh& mesh,
                                  const GroupOptions& options = {});

}  // namespace optbench::comm
