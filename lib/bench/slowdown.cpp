// Each round of `bench` times two calibrations beside a step: its roofline and, on a CPU, a fixed
// loop of arithmetic. Both are needed, since a shared machine's memory and arithmetic change speed
// independently. The slowdown between two runs is then found as follows:
//
// 1. Throttled rounds are dropped. If both runs have enough rounds in which the machine was in one
//    state, only those rounds are kept.
// 2. Each baseline round is paired with each new one, and its time is corrected by the ratios of
//    their calibrations. Each pair gives a least and a greatest slowdown.
// 3. Mann and Whitney's test turns the pairs into a range. Bonferroni's correction spreads the
//    chance that its lower end is wrong over all the cases.
//
// No calibration covers a network, so a step that waits for one is taken to follow the arithmetic.
#include "lib/bench/slowdown.h"

#include <algorithm>
#include <cmath>
#include <numbers>

namespace optbench::bench {
namespace {

constexpr double kErrorChance = 0.05;
// A step at this share of its roofline waits for memory.
constexpr double kMemoryBound = 0.85;
// Rounds whose calibrations are within this factor of a third one's met the machine in one state.
constexpr double kAlike = 1.08;
constexpr size_t kFewestAlike = 8;
constexpr size_t kMostRounds = 1000;

struct Round {
  double step;
  double roofline;
  double memory;      // seconds for a byte
  double arithmetic;  // the memory's again, on a GPU
};
using Rounds = std::vector<Round>;

Rounds rounds_in(const Timing& timing) {
  Rounds rounds;
  const size_t stride = timing.samples.size() / kMostRounds + 1;
  for (size_t index = 0; index < timing.samples.size(); index += stride) {
    const Sample& sample = timing.samples[index];
    const double memory = sample.roofline_seconds / timing.bytes_moved;
    if (!sample.throttled)
      rounds.push_back({sample.step.seconds, sample.roofline_seconds, memory,
                        sample.arithmetic_seconds > 0 ? sample.arithmetic_seconds : memory});
  }
  return rounds;
}

Rounds alike(const Rounds& rounds, const Round& anchor) {
  const auto is_near = [](double a, double b) { return std::max(a / b, b / a) <= kAlike; };
  Rounds near;
  std::copy_if(rounds.begin(), rounds.end(), std::back_inserter(near), [&](const Round& round) {
    return is_near(round.memory, anchor.memory) && is_near(round.arithmetic, anchor.arithmetic);
  });
  return near;
}

// Keeps the state of the machine that both runs saw most of, if both saw enough. The steps' own
// times play no part in the choice.
void keep_shared_state(Rounds& baseline, Rounds& fresh) {
  Rounds anchors = baseline;
  anchors.insert(anchors.end(), fresh.begin(), fresh.end());
  const auto shared = [&](const Round& anchor) {
    return std::min(alike(baseline, anchor).size(), alike(fresh, anchor).size());
  };
  const auto best = std::ranges::max_element(anchors, {}, shared);
  if (best == anchors.end() || shared(*best) < kFewestAlike) return;
  baseline = alike(baseline, *best);
  fresh = alike(fresh, *best);
}

// The z that a standard normal value exceeds with that chance.
double normal_quantile(double chance) {
  double low = 0;
  double high = 10;
  for (int halving = 0; halving < 50; ++halving) {
    const double middle = (low + high) / 2;
    (std::erfc(middle / std::numbers::sqrt2) / 2 > chance ? low : high) = middle;
  }
  return high;
}

// Of the n x m ratios, how many Mann and Whitney's test leaves beyond a one-sided limit.
double ratios_beyond(size_t n, size_t m, double chance) {
  const auto pairs = static_cast<double>(n * m);
  return std::floor(pairs / 2 - normal_quantile(chance) *
                                    std::sqrt(pairs * static_cast<double>(n + m + 1) / 12));
}

}  // namespace

std::optional<Slowdown> slowdown_of(const Timing& baseline, const Timing& fresh, int64_t cases) {
  Rounds before = rounds_in(baseline);
  Rounds after = rounds_in(fresh);
  keep_shared_state(before, after);
  if (before.empty() || after.empty()) return std::nullopt;
  std::vector<double> shares;
  for (const Round& round : before) shares.push_back(round.roofline / round.step);
  const double share = spread_of(shares).median;

  // A step takes the longer of its memory's time and its arithmetic's, and each follows its own
  // calibration. Only the longer one shows, so the other is known only within a range.
  std::vector<double> least;
  std::vector<double> likely;
  std::vector<double> most;
  for (const Round& old : before) {
    for (const Round& now : after) {
      const double memory = now.memory / old.memory;
      const double arithmetic = now.arithmetic / old.arithmetic;
      const double shortest = share >= kMemoryBound ? memory : std::max(share * memory, arithmetic);
      const double longest = std::max(std::min(share / kMemoryBound, 1.0) * memory, arithmetic);
      least.push_back(now.step / (old.step * longest));
      most.push_back(now.step / (old.step * shortest));
      likely.push_back(std::sqrt(least.back() * most.back()));
    }
  }
  std::sort(least.begin(), least.end());
  std::sort(most.begin(), most.end(), std::greater());
  const double below =
      ratios_beyond(before.size(), after.size(), kErrorChance / static_cast<double>(cases));
  const double above = ratios_beyond(before.size(), after.size(), kErrorChance);
  if (above < 0) return std::nullopt;
  return Slowdown{spread_of(likely).median - 1,
                  below < 0 ? -1 : least.at(static_cast<size_t>(below)) - 1,
                  most.at(static_cast<size_t>(above)) - 1};
}

}  // namespace optbench::bench
