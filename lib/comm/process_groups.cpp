#include "lib/comm/process_groups.h"

#include <fmt/format.h>

#include "lib/comm/host_values.h"
#include "lib/core/errors.h"

namespace optbench::comm {
namespace {

Group or_null(const std::optional<Group>& group) { return group.value_or(nullptr); }

void require_complete(const GroupCollection& given, const Mesh& mesh, bool uses_gloo) {
  const auto require = [](const std::optional<Group>& group, GroupKind kind) {
    if (group) return;
    throw InputError(
        fmt::format("the collection lacks a group: the {} process group is required, "
                    "though it may be null",
                    name_of(kind)));
  };
  require(given.dp, GroupKind::dp);
  if (mesh.cp > 1) require(given.dp_cp, GroupKind::dp_cp);
  require(given.expt_dp, GroupKind::expt_dp);
  require(given.mp, GroupKind::mp);
  require(given.tp_ep_pp, GroupKind::tp_ep_pp);
  if (uses_gloo) {
    throw InputError(
        "Gloo process groups are not supported with a group collection; "
        "set use_gloo_process_groups to false");
  }
}

void require_sizes(const GroupCollection& given, const Mesh& mesh) {
  for (const auto& [group, kind] : {std::pair{given.dp, GroupKind::dp},
                                    {given.dp_cp, GroupKind::dp_cp},
                                    {given.expt_dp, GroupKind::expt_dp},
                                    {given.mp, GroupKind::mp},
                                    {given.tp_ep_pp, GroupKind::tp_ep_pp},
                                    {given.tp, GroupKind::tp},
                                    {given.cp, GroupKind::cp},
                                    {given.pp, GroupKind::pp}}) {
    if (!or_null(group) || or_null(group)->size() == mesh.size(kind)) continue;
    throw InputError(fmt::format("the {} process group has size {}, but {} needs {}", name_of(kind),
                                 or_null(group)->size(), mesh.describe(), mesh.size(kind)));
  }
}

}  // namespace

ProcessGroups make_process_groups(const Group& world, const Mesh& mesh,
                                  const GroupOptions& options) {
  if (!world) throw InputError("the process groups need a world");
  const GroupCollection given = options.collection.value_or(GroupCollection{});
  all_or_none(*world, "the check of the process groups", [&] {
    validate(mesh);
    if (mesh.world() != world->size()) {
      throw InputError(fmt::format("{} needs a world of {}, and this one has {}", mesh.describe(),
                                   mesh.world(), world->size()));
    }
    if (options.collection) require_complete(given, mesh, options.use_gloo_process_groups);
    require_sizes(given, mesh);
  });
  const auto or_from_mesh = [&](const Group& group, GroupKind kind) {
    if (group) return group;
    return world->split(std::string(name_of(kind)), mesh.leader(kind, world->rank()),
                        world->rank());
  };
  // Within mp, tp is the faster axis.
  const Group mp = or_null(given.mp);
  Group tp = or_null(given.tp);
  if (!tp && mp) tp = mp->split("tp", mp->rank() / mesh.tp, mp->rank());
  Group dp_cp = or_null(given.dp_cp);
  if (!dp_cp && mesh.cp == 1) dp_cp = or_null(given.dp);

  ProcessGroups groups{
      mesh,    world,  or_from_mesh(tp, GroupKind::tp), or_from_mesh(dp_cp, GroupKind::dp_cp),
      nullptr, nullptr};
  groups.expt_dp =
      mesh.ep == 1 ? groups.dp_cp : or_from_mesh(or_null(given.expt_dp), GroupKind::expt_dp);
  if (mesh.pp == 1) return groups;
  Group pp = or_null(given.pp);
  if (!pp && mp) pp = mp->split("pp", mp->rank() % mesh.tp, mp->rank());
  pp = or_from_mesh(pp, GroupKind::pp);
  groups.stage = pp->rank();
  const bool is_end = groups.stage == 0 || groups.stage == mesh.pp - 1;
  groups.embedding = pp->split("the first and last stage", is_end ? 0 : -1, groups.stage);
  return groups;
}

}  // namespace optbench::comm
