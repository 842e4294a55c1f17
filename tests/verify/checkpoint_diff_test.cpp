#include "lib/verify/checkpoint/checkpoint_diff.h"

#include <gmock/gmock.h>

#include "lib/reference/rounding.h"
#include "tests/support/held_checkpoint.h"

namespace optbench::test {
namespace {

using testing::AllOf;
using testing::HasSubstr;
using testing::StartsWith;

// The verdict, and then a line for each difference and doubt.
std::string diff_of(HeldCheckpoint first, HeldCheckpoint second) {
  ThreadPool pool(1);
  const verify::CheckpointDifference found = verify::diff_checkpoints(first, second, pool);
  std::string text(name_of(found.verdict()));
  for (const verify::StateDifference& one : found.differences)
    text += "\n" + one.kind + ": " + one.text;
  for (const std::string& doubt : found.doubts) text += "\n" + doubt;
  return text;
}

void swap_moments(HeldCheckpoint& saved) {
  for (const Slot slot : {Slot::exp_avg, Slot::exp_avg_sq})
    std::swap(saved.values(0, slot), saved.values(1, slot));
}

class CheckpointDiff : public testing::Test {
 protected:
  std::string converted() const { return diff_of(first_, second_); }

  ShortRun run_{{}, {.param = DType::fp32, .state = {}}};
  HeldCheckpoint first_{run_.step(40)};
  HeldCheckpoint second_ = first_;
};

TEST_F(CheckpointDiff, OrderAndFlatnessDoNotMatterAndOneBitDoes) {
  float& value = second_.values(1, Slot::exp_avg)[17];
  first_.array(0, Slot::exp_avg).shape = {15, 20};
  std::ranges::reverse(second_.listing().tensors);
  EXPECT_EQ(converted(), "same");
  value = std::nextafter(value, 1.0F);
  EXPECT_THAT(converted(),
              HasSubstr("changed: exp_avg of p1 differs in 1 of 300 values; element 17"));
}

TEST_F(CheckpointDiff, NamesSwappedTensors) {
  swap_moments(second_);
  EXPECT_THAT(converted(),
              HasSubstr("swapped: exp_avg of p0 now has the values that exp_avg of p1 had"));
}

TEST_F(CheckpointDiff, NamesResetTruncatedAndReorderedTensors) {
  std::ranges::fill(second_.values(0, Slot::exp_avg_sq), 0);
  std::ranges::fill(std::span(second_.values(1, Slot::exp_avg)).subspan(150), 0);
  second_.array(2, Slot::exp_avg).shape = {32};
  std::ranges::reverse(second_.values(2, Slot::exp_avg_sq));
  EXPECT_THAT(
      converted(),
      AllOf(HasSubstr("reset: exp_avg_sq of p0"),
            HasSubstr("truncated: exp_avg of p1 has lost 150 values to zero, from element 150"),
            HasSubstr("truncated: exp_avg of p2 is 40 in the first, and 32"),
            HasSubstr("reordered: exp_avg_sq of p2")));
}

TEST_F(CheckpointDiff, NamesRoundedTensors) {
  reference::round_nearest(DType::bf16, second_.values(0, Slot::exp_avg));
  reference::round_nearest(DType::fp16, second_.values(1, Slot::exp_avg_sq));
  for (float& value : second_.values(2, Slot::param))
    value = std::bit_cast<float>(std::bit_cast<uint32_t>(value) & 0xFFFF0000);
  EXPECT_THAT(converted(), AllOf(HasSubstr("rounded: exp_avg of p0 was rounded to bf16"),
                                 HasSubstr("exp_avg_sq of p1 was rounded to fp16, where"),
                                 HasSubstr("rounded: param of p2 was cut to bf16")));
}

TEST_F(CheckpointDiff, NamesLostTensorsAndSettings) {
  second_.remove(0, Slot::exp_avg);
  second_.listing().tensors.pop_back();
  second_.listing().groups[0].values.weight_decay = 0;
  EXPECT_THAT(converted(), AllOf(HasSubstr("missing: exp_avg of p0 is only in the first"),
                                 HasSubstr("missing: the moments of p2 are only in the first"),
                                 HasSubstr("settings: weight_decay is 0.01 in the first, and 0")));
}

TEST_F(CheckpointDiff, AChangedCountIsNotTakenForAnotherStep) {
  for (const int64_t count : {0, 1, 20, 41, 4000}) {
    second_.listing().counts[0].value = count;
    for (subject::SavedTensor& tensor : second_.listing().tensors) tensor.count = count;
    EXPECT_THAT(converted(), HasSubstr("count: the count of p0 is 40 in the first")) << count;
  }
}

TEST_F(CheckpointDiff, PositionsArePairedWithNamesByTheirValues) {
  first_.forget_names();
  EXPECT_EQ(converted(), "same");
  HeldCheckpoint spoilt = second_;
  std::ranges::fill(spoilt.values(1, Slot::exp_avg), 0);
  EXPECT_THAT(diff_of(first_, spoilt), HasSubstr("reset: exp_avg of p1"));
  std::ranges::fill(spoilt.values(1, Slot::exp_avg_sq), 0);
  EXPECT_THAT(diff_of(first_, spoilt), StartsWith("different"));
  swap_moments(second_);
  EXPECT_THAT(converted(), AllOf(StartsWith("no verdict"), HasSubstr("tensors were swapped, or")));
  // A converter that has the names in a wrong order lists its own tensors in that order too.
  std::swap(second_.listing().tensors[0], second_.listing().tensors[1]);
  EXPECT_THAT(converted(), StartsWith("no verdict"));
}

TEST_F(CheckpointDiff, AWeightThatNoOptimizerTrainsMustBeKeptUnlessItIsACopy) {
  subject::SavedTensor extra{"ema", true, {300}, {}, {}, {first_.array(0, Slot::param)}};
  first_.listing().tensors.push_back(extra);
  EXPECT_EQ(converted(), "same");
  first_.listing().tensors.back().arrays[0].id = first_.array(0, Slot::exp_avg).id;
  EXPECT_THAT(converted(), HasSubstr("missing: the weights of ema are only in the first"));
}

TEST_F(CheckpointDiff, APrefixOnEveryNameHidesNoSwap) {
  for (subject::SavedTensor& tensor : second_.listing().tensors) tensor.name.insert(0, "net.");
  EXPECT_EQ(converted(), "same");
  std::swap(second_.values(0, Slot::param), second_.values(1, Slot::param));
  EXPECT_THAT(converted(), HasSubstr("swapped: param of p0"));
}

TEST_F(CheckpointDiff, ALaterStepMustHaveLoadedTheWeightsAndTheScheduler) {
  first_.listing().counts[0].relation = subject::OtherCount::Relation::any_pace;
  const HeldCheckpoint later(run_.step(10));
  EXPECT_EQ(diff_of(first_, later), "continues");
  HeldCheckpoint spoilt = later;
  std::ranges::reverse(spoilt.values(1, Slot::param));
  EXPECT_THAT(diff_of(first_, spoilt), HasSubstr("changed: param of p1 has moved by"));
  spoilt = later;
  spoilt.listing().counts[0].value = 10;
  EXPECT_THAT(diff_of(first_, spoilt), HasSubstr("count: global_step went from 40 to 10"));
}

TEST_F(CheckpointDiff, WhatNoLimitCanJudgeIsNoVerdict) {
  HeldCheckpoint later(run_.step(10));
  HeldCheckpoint stopped = later;
  stopped.listing().tensors[2].count = 40;
  for (const Slot slot : {Slot::param, Slot::exp_avg, Slot::exp_avg_sq})
    stopped.values(2, slot) = first_.values(2, slot);
  EXPECT_THAT(diff_of(first_, stopped), StartsWith("no verdict\nnone of the 10 steps reached p2"));
  swap_moments(later);
  first_.listing().groups[0].foreign_keys = {"clip_exp"};
  EXPECT_THAT(diff_of(first_, later), AllOf(StartsWith("no verdict"), HasSubstr("another rule")));
  ShortRun quick({.beta2 = 0.9});
  const HeldCheckpoint early(quick.step(3));
  EXPECT_THAT(diff_of(early, HeldCheckpoint(quick.step(70))),
              AllOf(StartsWith("no verdict"), HasSubstr("nearer")));
}

TEST(LaterCheckpoint, ContinuesInEveryFormatOnTheHardestGradients) {
  for (const double beta2 : {0.95, 0.999}) {
    const Hyperparameters values{.lr = 0.05, .beta2 = beta2};
    for (const Precision& precision : some_precisions()) {
      for (const GradientAt& gradient : hard_gradients(values)) {
        ShortRun run(values, precision, gradient);
        const HeldCheckpoint early(run.step(3));
        const HeldCheckpoint next(run.step(1));
        EXPECT_EQ(diff_of(early, next), "continues");
        EXPECT_EQ(diff_of(HeldCheckpoint(run.step(20)), next), "continues");
      }
    }
  }
}

TEST_F(CheckpointDiff, AResetBetweenTwoStepsShowsLongAfter) {
  for (const Slot slot : {Slot::exp_avg, Slot::exp_avg_sq})
    run_.optimizer->write_state(1, slot, std::vector<float>(ShortRun::kLength));
  EXPECT_THAT(diff_of(first_, HeldCheckpoint(run_.step(20))),
              AllOf(HasSubstr("reset: exp_avg_sq of p1 fell"), testing::Not(HasSubstr("p0"))));
}

TEST_F(CheckpointDiff, AFirstMomentMustFollowFromItsSecond) {
  run_.optimizer->write_state(1, Slot::exp_avg, std::vector<float>(ShortRun::kLength));
  EXPECT_THAT(diff_of(first_, HeldCheckpoint(run_.step(2))),
              HasSubstr("changed: exp_avg of p1 went"));
}

TEST_F(CheckpointDiff, ALaterStepMustBeOfTheSameRunAndTensors) {
  HeldCheckpoint later(run_.step(5));
  EXPECT_EQ(diff_of(first_, later), "continues");
  EXPECT_THAT(
      diff_of(first_, HeldCheckpoint(ShortRun({}, run_.precision, &noisy_gradient, 2).step(45))),
      StartsWith("different"));
  HeldCheckpoint behind = later;
  behind.listing().counts[0].value = 50;
  EXPECT_THAT(diff_of(first_, behind), HasSubstr("while the optimizer took 5 steps"));
  swap_moments(later);
  EXPECT_THAT(diff_of(first_, later), HasSubstr("another tensor or run"));
}

TEST(LaterCheckpoint, WithNoSecondMomentThereIsNoVerdict) {
  ShortRun run({.algorithm = Algorithm::sgd});
  const HeldCheckpoint early(run.step(3));
  EXPECT_THAT(diff_of(early, HeldCheckpoint(run.step(3))), StartsWith("no verdict\nno limit ties"));
  std::array uncounted{early, HeldCheckpoint(run)};
  for (HeldCheckpoint& saved : uncounted) {
    saved.listing().counts.clear();
    for (subject::SavedTensor& tensor : saved.listing().tensors) tensor.count.reset();
  }
  EXPECT_THAT(diff_of(uncounted[0], uncounted[1]),
              StartsWith("no verdict\nevery moment has changed"));
}

}  // namespace
}  // namespace optbench::test
