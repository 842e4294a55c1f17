// The gate's statistics, on a made-up machine whose memory and arithmetic change speed apart.
#include "lib/bench/slowdown.h"

#include <gtest/gtest.h>

#include <random>

namespace optbench::test {
namespace {

struct Machine {
  double memory = 1;
  double arithmetic = 1;
  double noise = 0.01;
  int rounds = 21;
};

// On the usual machine, its traffic takes 1 and its arithmetic `work`.
bench::Timing run_on(const Machine& machine, double work, double slowdown, unsigned seed) {
  std::mt19937 random(seed);
  const auto noisy = [&](double value) {
    return value * std::exp(machine.noise * std::normal_distribution()(random));
  };
  bench::Timing timing;
  timing.bytes_moved = 1;
  for (int round = 0; round < machine.rounds; ++round) {
    const double step = std::max(machine.memory, work * machine.arithmetic) * (1 + slowdown);
    timing.samples.push_back(
        {{noisy(step)}, noisy(machine.memory), false, noisy(machine.arithmetic)});
  }
  return timing;
}

bench::Slowdown judged(const Machine& now, double work, double slowdown, int64_t cases = 1) {
  return bench::slowdown_of(run_on({}, work, 0, 1), run_on(now, work, slowdown, 2), cases).value();
}

TEST(Slowdown, ItsRangeHoldsTheTruthHoweverTheMachineChanged) {
  for (const double work : {0.3, 0.9, 1.1, 1.5, 4.0}) {
    for (const double memory : {0.6, 1.0, 1.6}) {
      for (const double arithmetic : {0.7, 1.0, 1.4}) {
        for (const double truth : {0.0, 0.15}) {
          // Between 0.85 of the roofline and all of it, a step is taken to wait for memory.
          const double doubt = work == 1.1 ? 0.11 : 0.02;
          const bench::Slowdown found = judged({memory, arithmetic}, work, truth);
          EXPECT_LE(found.at_least, truth + 0.02) << work << " " << memory << " " << arithmetic;
          EXPECT_GE(found.at_most, truth - doubt) << work << " " << memory << " " << arithmetic;
        }
      }
    }
  }
}

TEST(Slowdown, IsSharpWhereOnlyWhatTheStepWaitsForGotSlower) {
  for (const auto& [machine, work] :
       {std::pair{Machine{1.5, 1}, 0.5}, {Machine{1, 1.4}, 3.0}, {Machine{0.7, 1}, 3.0}}) {
    EXPECT_LT(judged(machine, work, 0).at_most, 0.03);
    EXPECT_GT(judged(machine, work, 0.15).at_least, 0.12);
  }
}

TEST(Slowdown, AFasterMachineDoesNotHideIt) {
  EXPECT_GT(judged({0.7, 0.7}, 0.5, 0.15).at_least, 0.12);
}

TEST(Slowdown, UsesTheRoundsInWhichTheMachineWasTheSame) {
  bench::Timing fresh = run_on({.memory = 0.6, .rounds = 30}, 0.9, 0.15, 3);
  for (const bench::Sample& sample : run_on({.rounds = 10}, 0.9, 0.15, 4).samples)
    fresh.samples.push_back(sample);
  const bench::Slowdown found = bench::slowdown_of(run_on({}, 0.9, 0, 1), fresh, 1).value();
  EXPECT_NEAR(found.at_least, 0.15, 0.03);
  EXPECT_NEAR(found.at_most, 0.15, 0.03);
}

TEST(Slowdown, ManyCasesRaiseNoMoreFalseAlarmsThanOne) {
  constexpr int64_t kCases = 50;
  const Machine noisy{.noise = 0.1};
  int corrected = 0;
  int alone = 0;
  for (unsigned seed = 0; seed < 400; ++seed) {
    const bench::Timing before = run_on(noisy, 4, 0, 2 * seed);
    const bench::Timing after = run_on(noisy, 4, 0, 2 * seed + 1);
    corrected += bench::slowdown_of(before, after, kCases).value().at_least > 0 ? 1 : 0;
    alone += bench::slowdown_of(before, after, 1).value().at_least > 0 ? 1 : 0;
  }
  // 0.4 and 20 are expected; a Poisson count of 0.4 passes 3 once in a thousand times.
  EXPECT_LE(corrected, 3);
  EXPECT_GE(alone, 8);
}

TEST(Slowdown, NeedsSamplesThatWereNotThrottled) {
  bench::Timing throttled = run_on({}, 1, 0, 1);
  for (size_t round = 1; round < throttled.samples.size(); ++round)
    throttled.samples[round].throttled = true;
  EXPECT_FALSE(bench::slowdown_of(run_on({.rounds = 3}, 1, 0, 2), throttled, 1));
}

}  // namespace
}  // namespace optbench::test
