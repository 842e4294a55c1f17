#include <gmock/gmock.h>

#include "lib/backend/cpu_backend.h"
#include "lib/comm/process_groups.h"
#include "lib/comm/staged.h"
#include "lib/comm/threads.h"
#include "tests/support/collectives.h"
#include "tests/support/refusal.h"

namespace optbench::test {
namespace {

using comm::Group;
using comm::GroupKind;
using comm::Mesh;
using testing::ElementsAre;
using testing::HasSubstr;

std::string groups_of(const Mesh& mesh, GroupKind kind) {
  std::string text;
  for (int rank = 0; rank < mesh.world(); ++rank) {
    const std::vector<int> members = mesh.members(kind, rank);
    EXPECT_EQ(members.at(static_cast<size_t>(mesh.index(kind, rank))), rank);
    if (mesh.leader(kind, rank) != rank) continue;
    text += text.empty() ? "" : " ";
    for (const int member : members) text += std::to_string(member);
  }
  return text;
}

TEST(Mesh, GroupsAreMegatrons) {
  const Mesh dense{.tp = 2, .cp = 2, .dp = 2};
  const Mesh experts{.tp = 2, .cp = 2, .dp = 2, .ep = 2};
  for (const GroupKind kind : {GroupKind::tp, GroupKind::mp, GroupKind::tp_ep_pp})
    EXPECT_EQ(groups_of(dense, kind), "01 23 45 67");
  EXPECT_EQ(groups_of(dense, GroupKind::cp), "02 13 46 57");
  EXPECT_EQ(groups_of(experts, GroupKind::ep), "02 13 46 57");
  EXPECT_EQ(groups_of(dense, GroupKind::dp), "04 15 26 37");
  EXPECT_EQ(groups_of(experts, GroupKind::expt_dp), "04 15 26 37");
  EXPECT_EQ(groups_of(dense, GroupKind::dp_cp), "0246 1357");
  EXPECT_EQ(groups_of(dense, GroupKind::expt_dp), "0246 1357");
  EXPECT_EQ(groups_of(experts, GroupKind::tp_ep_pp), "0123 4567");
  EXPECT_EQ(groups_of({.tp = 2, .dp = 2, .pp = 2}, GroupKind::mp), "0145 2367");
  EXPECT_EQ(groups_of({.tp = 2, .dp = 2, .pp = 2}, GroupKind::pp), "04 15 26 37");
}

TEST(Mesh, AnImpossibleOneNamesTheFactor) {
  EXPECT_THAT(refusal([] { validate(Mesh{.dp = 4, .ep = 3}); }),
              HasSubstr("ep 3 does not divide dp x cp, which is 4"));
  EXPECT_THAT(refusal([] { validate(Mesh{.cp = 0}); }), HasSubstr("cp must be at least 1"));
  EXPECT_THAT(refusal([] {
                validate(Mesh{65536, 65536, 65536});
              }),
              HasSubstr("more than 131,072 ranks"));
}

TEST(ProcessGroups, ACollectionIsValidatedInMegatronsOrder) {
  comm::run_on_threads(2, [](const Group& world) {
    comm::GroupOptions options{comm::GroupCollection{}, true};
    comm::GroupCollection& given = *options.collection;
    const auto refusal_under = [&](const Mesh& mesh) {
      return refusal([&] { make_process_groups(world, mesh, options); });
    };
    const Mesh mesh{.dp = 2};
    EXPECT_THAT(refusal_under(mesh), HasSubstr("the dp process group is required"));
    given.dp = world;
    EXPECT_THAT(refusal_under({.cp = 2}), HasSubstr("dp_cp process group is required"));
    EXPECT_THAT(refusal_under(mesh), HasSubstr("expt_dp process group is required"));
    given.expt_dp = nullptr;
    EXPECT_THAT(refusal_under(mesh), HasSubstr("mp process group is required"));
    given.mp = nullptr;
    EXPECT_THAT(refusal_under(mesh), HasSubstr("tp_ep_pp process group is required"));
    given.tp_ep_pp = nullptr;
    EXPECT_THAT(refusal_under(mesh), HasSubstr("Gloo process groups are not supported"));
    options.use_gloo_process_groups = false;
    EXPECT_THAT(refusal_under({.tp = 2}),
                HasSubstr("the dp process group has size 2, but tp 2 needs 1"));
    EXPECT_THAT(refusal_under({.dp = 4}), HasSubstr("needs a world of 4"));
    EXPECT_EQ(make_process_groups(world, mesh, options).dp_cp, world);
  });
}

TEST(ProcessGroups, ACallersOwnRankOrderIsFollowed) {
  comm::run_on_threads(8, [](const Group& world) {
    // dp fastest, which is not the mesh's order.
    const int rank = world->rank();
    const comm::GroupCollection given{.dp = world->split("dp", rank / 2, 0),
                                      .dp_cp = {},
                                      .expt_dp = nullptr,
                                      .mp = world->split("mp", rank % 2, 0),
                                      .tp_ep_pp = nullptr,
                                      .tp = {},
                                      .cp = {},
                                      .pp = {}};
    const comm::ProcessGroups groups =
        make_process_groups(world, {.tp = 2, .dp = 2, .pp = 2}, {given});
    EXPECT_THAT(groups.tp->membership().world_ranks, ElementsAre(rank & 5, rank | 2));
    EXPECT_THAT(groups.embedding->membership().world_ranks, ElementsAre(rank & 3, rank | 4));
    EXPECT_EQ(groups.stage, rank / 4);
  });
}

TEST(Staging, CollectivesWorkInOneRoundAndInMany) {
  comm::run_on_threads(3, [](const Group& world) {
    const std::shared_ptr<backend::Backend> backend = backend::make_cpu_backend({1, ""});
    expect_collectives_work(*world, *backend);
    for (const size_t bytes : {size_t{1}, size_t{40}, comm::kStagingBytes})
      expect_collectives_work(*for_backend(world, backend, bytes), *backend);
  });
}

TEST(ThreadRanks, APartOfAnyLengthIsGatheredInRounds) {
  comm::run_on_threads(2, [](const Group& world) {
    for (const size_t bytes : {comm::kHostRoundBytes, comm::kHostRoundBytes + 3}) {
      const auto part_of = [&](int rank) {
        return "<" + std::string(bytes - 2, static_cast<char>('0' + rank)) + ">";
      };
      std::string parts(2 * bytes, ' ');
      parts.replace(static_cast<size_t>(world->rank()) * bytes, bytes, part_of(world->rank()));
      world->all_gather("a long gather", parts.data(), bytes);
      EXPECT_TRUE(parts == part_of(0) + part_of(1));
    }
  });
}

}  // namespace
}  // namespace optbench::test
