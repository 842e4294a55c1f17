// These also run under ThreadSanitizer.
#include "lib/comm/threads.h"

#include <gmock/gmock.h>

#include <future>
#include <numeric>

#include "lib/comm/host_values.h"
#include "tests/support/refusal.h"

namespace optbench::test {
namespace {

using comm::Group;
using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;

std::string failure_of(int ranks, const std::function<void(const Group&)>& body,
                       double timeout = 600) {
  return refusal<comm::RankError>(
      [&] { comm::run_on_threads(ranks, body, comm::Seconds(timeout)); });
}

TEST(Threads, SixtyFourRanksMixCollectivesOverCrossingGroups) {
  comm::run_on_threads(64, [](const Group& world) {
    const Group row = world->split("row", world->rank() / 8, 0);
    const Group column = world->split("column", world->rank() % 8, 0);
    for (int round = 0; round < 10; ++round) {
      std::vector<float> values(8, static_cast<float>(world->rank() + round));
      row->reduce_scatter("rows", values.data(), 1, comm::Reduction::sum_fp32);
      row->all_gather("rows again", values.data(), sizeof(float));
      column->all_reduce("columns", values.data(), 8, comm::Reduction::sum_fp32);
      EXPECT_THAT(values, testing::Each(63 * 32 + 64 * round));
      int own = world->rank();
      int before = -1;
      const comm::Message send{(own + 1) % 64, &own, sizeof own};
      const comm::Message receive{(own + 63) % 64, &before, sizeof before};
      world->exchange("a ring", {&send, 1}, {&receive, 1});
      EXPECT_EQ(before, (own + 63) % 64);
    }
  });
}

TEST(Threads, ASplitOrdersByKeyAndLeavesOutNegativeColors) {
  comm::run_on_threads(4, [](const Group& world) {
    const Group part = world->split("part", world->rank() == 1 ? -1 : 7, -world->rank());
    ASSERT_EQ(part == nullptr, world->rank() == 1);
    if (!part) return;
    EXPECT_THAT(part->membership().world_ranks, ElementsAre(3, 2, 0));
    EXPECT_THAT(comm::gather_texts(*part, "texts", std::string(world->rank(), 'x')),
                ElementsAre("xxx", "xx", ""));
  });
}

TEST(Threads, ARankThatThrowsEndsAllAndIsNamed) {
  EXPECT_EQ(failure_of(8,
                       [](const Group& world) {
                         for (int round = 0;; ++round) {
                           if (world->rank() == 5 && round == 3)
                             throw std::runtime_error("its disk is full");
                           comm::gather_values(*world, "the norm", std::array<char, 4096>{});
                         }
                       }),
            "rank 5 failed: its disk is full");
}

TEST(Threads, ARankThatHangsIsNamedWithTheCollectiveAndLeftBehind) {
  const auto release = std::make_shared<std::promise<void>>();
  const auto woke = std::make_shared<std::promise<std::string>>();
  const auto body = [release, woke](const Group& world) {
    if (world->rank() != 2) return static_cast<void>(comm::gather_values(*world, "the norm", 0));
    release->get_future().wait();
    woke->set_value(refusal<comm::RankError>([&] { comm::gather_values(*world, "the norm", 0); }));
  };
  const std::string failure =
      refusal<comm::LostRank>([&] { comm::run_on_threads(4, body, comm::Seconds(1.5)); });
  EXPECT_EQ(failure,
            "rank 2 did not answer within 1 s; ranks 0, 1, 3 waited in the norm over the world");
  release->set_value();
  EXPECT_EQ(woke->get_future().get(), failure);
}

// With the default timeout, any of these would take ten minutes if it were not seen at once.
TEST(Threads, DeadlocksAreSeenWithoutWaiting) {
  EXPECT_THAT(failure_of(3,
                         [](const Group& world) {
                           if (world->rank() != 1) comm::gather_values(*world, "the norm", 0);
                         }),
              HasSubstr("rank 1 ended early; ranks 0, 2 waited in the norm"));
  EXPECT_THAT(
      failure_of(2,
                 [](const Group& world) {
                   const Group twin = world->split("its twin", 0, 0);
                   comm::gather_values(world->rank() == 0 ? *world : *twin, "a sum", 0);
                 }),
      AllOf(HasSubstr("no rank can go on"), HasSubstr("rank 1 waited in a sum over its twin")));
  EXPECT_THAT(failure_of(2,
                         [](const Group& world) {
                           comm::gather_values(*world, world->rank() == 0 ? "this" : "that", 0);
                         }),
              AllOf(HasSubstr("called this"), HasSubstr("called that")));
}

TEST(Threads, BuffersThatDoNotMatchAreAnError) {
  EXPECT_THAT(failure_of(2,
                         [](const Group& world) {
                           std::array<int, 4> data{};
                           world->all_gather("a gather", data.data(),
                                             4 + 4 * static_cast<size_t>(world->rank()));
                         }),
              HasSubstr("do not match"));
  EXPECT_THAT(failure_of(2,
                         [](const Group& world) {
                           int data = 0;
                           const comm::Message send{1 - world->rank(), &data, sizeof data};
                           world->exchange("a letter that none expects", {&send, 1}, {});
                         }),
              HasSubstr("do not match"));
}

TEST(Threads, OneRanksRefusalReachesAllAndTheGroupGoesOn) {
  comm::run_on_threads(3, [](const Group& world) {
    EXPECT_EQ(refusal([&] {
                comm::all_or_none(*world, "a check", [&] {
                  if (world->rank() == 2) throw InputError("no such file");
                });
              }),
              "rank 2: no such file");
    EXPECT_THAT(comm::gather_values(*world, "ranks", world->rank()), ElementsAre(0, 1, 2));
  });
}

}  // namespace
}  // namespace optbench::test
