#include <gmock/gmock.h>

#include "lib/reference/rounding.h"
#include "lib/verify/checkpoint/health.h"
#include "tests/support/held_checkpoint.h"

namespace optbench::test {
namespace {

using testing::AllOf;
using testing::Contains;
using testing::HasSubstr;
using testing::IsEmpty;
using testing::Not;

struct Health {
  explicit Health(HeldCheckpoint checkpoint, const std::vector<std::string>& allowed = {}) {
    ThreadPool pool(1);
    figures = verify::check_health(checkpoint, verify::Allowances(allowed), pool, findings);
    for (const verify::CheckResult& check : findings.checks) {
      if (check.has_failed())
        faults += check.name + ": " + check.reason + ": " + check.cause + "\n";
    }
  }

  verify::Findings findings;
  verify::CheckpointHealth figures;
  std::string faults;
};

class CheckpointHealth : public testing::Test {
 protected:
  void SetUp() override {
    const Health whole(saved_);
    ASSERT_EQ(whole.faults + whole.findings.no_verdict, "");
    ASSERT_THAT(whole.findings.warnings, IsEmpty());
  }

  void set_counts(int64_t count) {
    for (subject::SavedTensor& tensor : saved_.listing().tensors) tensor.count = count;
  }

  HeldCheckpoint saved_{ShortRun().step(8)};
};

TEST(HonestCheckpoint, PassesInEveryFormatAtEveryStepOnTheHardestGradients) {
  for (const double beta2 : {0.95, 0.999}) {
    const Hyperparameters values{.beta2 = beta2};
    for (const Precision& precision : some_precisions()) {
      for (const GradientAt& gradient : hard_gradients(values)) {
        ShortRun run(values, precision, gradient);
        for (const int steps : {1, 1, 28})
          EXPECT_EQ(Health(HeldCheckpoint(run.step(steps))).faults, "") << run.steps;
      }
    }
  }
}

TEST(HonestCheckpoint, CanComeWithinAPercentOfTheLimit) {
  for (const auto& [beta2, endless] : {std::pair{0.95, 1.1653}, {0.999, 7.2703}}) {
    const Hyperparameters values{.beta2 = beta2};
    HeldCheckpoint saved(ShortRun(values, {}, hard_gradients(values)[1]).step(70));
    const verify::TensorHealth tensor = Health(saved).figures.tensors.at(0);
    EXPECT_NEAR(tensor.ratio.value(), endless, 1e-3);
    saved.values(0, Slot::exp_avg)[5] *= 1.01F;
    EXPECT_THAT(Health(saved).faults, AllOf(HasSubstr("past what the betas"), HasSubstr("p0[5]")));
  }
}

TEST(SpoiltCheckpoint, FailsInEveryFormatIfOneTensorsSecondMomentIsLostOrFarTooSmall) {
  for (const Precision& precision : some_precisions()) {
    for (const float factor : {0.0F, 0x1p-10F}) {
      HeldCheckpoint saved(ShortRun({}, precision).step(8));
      for (float& value : saved.values(1, Slot::exp_avg_sq)) value *= factor;
      EXPECT_THAT(Health(saved).faults, AllOf(HasSubstr("moments: "), HasSubstr("p1[")));
    }
  }
}

TEST_F(CheckpointHealth, NamesAValueThatIsNotFinite) {
  for (const Slot slot : kAdamSlots) {
    HeldCheckpoint spoilt = saved_;
    spoilt.values(1, slot)[7] = slot == Slot::exp_avg ? INFINITY : NAN;
    EXPECT_THAT(Health(spoilt).faults,
                AllOf(HasSubstr("finite: "), HasSubstr(std::string(name_of(slot)) + " of p1[7]")));
  }
}

TEST_F(CheckpointHealth, AMaskMayHoldInfinitiesAndAWeightMayNot) {
  HeldCheckpoint saved(ShortRun({}, {.param = DType::fp32, .state = {}}).step(8));
  saved.forget_names();
  saved.values(5, Slot::param)[3] = -INFINITY;
  EXPECT_THAT(Health(saved).faults, HasSubstr("param of p2[3]"));
  for (float& value : saved.values(5, Slot::param)) value = std::isinf(value) ? value : 0;
  EXPECT_EQ(Health(saved).faults, "");
  std::ranges::fill(saved.values(5, Slot::param), INFINITY);
  EXPECT_THAT(Health(saved).faults, HasSubstr("param of p2[0]"));
}

TEST_F(CheckpointHealth, NamesImpossibleSecondMoments) {
  saved_.values(2, Slot::exp_avg_sq)[9] = 0;
  EXPECT_THAT(Health(saved_).faults, AllOf(HasSubstr("zero under a live"), HasSubstr("p2[9]")));
  saved_.values(2, Slot::exp_avg_sq)[9] = -1e-9F;
  EXPECT_THAT(Health(saved_).faults, AllOf(HasSubstr("negative"), HasSubstr("p2[9]")));
  std::swap(saved_.values(0, Slot::exp_avg), saved_.values(0, Slot::exp_avg_sq));
  EXPECT_THAT(Health(saved_).faults, HasSubstr("may be a first moment"));
}

TEST_F(CheckpointHealth, MomentsOfTwoTensorsDoNotFit) {
  std::swap(saved_.values(0, Slot::exp_avg), saved_.values(1, Slot::exp_avg));
  EXPECT_THAT(Health(saved_).faults, HasSubstr("past what the betas allow"));
  saved_.listing().groups[0].foreign_keys = {"clip_exp"};
  const Health alike(saved_);
  EXPECT_EQ(alike.faults, "");
  EXPECT_THAT(alike.findings.no_verdict, HasSubstr("clip_exp may mean another rule"));
}

TEST_F(CheckpointHealth, ASecondMomentThatUnderflowsInFp16FailsUnlessEpsOutweighsIt) {
  for (const Slot slot : {Slot::exp_avg, Slot::exp_avg_sq}) {
    reference::round_nearest(DType::fp16, saved_.values(0, slot));
    saved_.array(0, slot).format.dtype = DType::fp16;
  }
  EXPECT_THAT(Health(saved_).faults, HasSubstr("underflowed in fp16"));
  saved_.listing().groups[0].values.eps = 1e-3;
  const Health harmless(saved_);
  EXPECT_EQ(harmless.faults, "");
  EXPECT_THAT(harmless.findings.warnings, Contains(HasSubstr("have underflowed to zero")));
}

TEST_F(CheckpointHealth, CountsMustAgreeAsFarAsTheTrainersCan) {
  using Relation = subject::OtherCount::Relation;
  for (const auto& [relation, value, fits] : {std::tuple{Relation::equal, 9, false},
                                              {Relation::equal, 7, false},
                                              {Relation::with_skips, 40, true},
                                              {Relation::with_skips, 100, false},
                                              {Relation::at_least, 100, true},
                                              {Relation::at_least, 7, false}}) {
    saved_.listing().counts = {{"global_step", value, relation, {}}};
    EXPECT_EQ(Health(saved_).faults.starts_with("counts: "), !fits) << value;
  }
}

TEST_F(CheckpointHealth, ASchedulerOfUnknownPaceMustBeAtAWholeFractionOfTheCount) {
  const auto at = [&](int64_t value, const std::vector<std::string>& allowed = {}) {
    saved_.listing().counts = {{"last_epoch", value, subject::OtherCount::Relation::any_pace, {}}};
    const Health health(saved_, allowed);
    return health.faults.empty() ? (health.findings.no_verdict.empty() ? "pass" : "open") : "fail";
  };
  for (const int64_t value : {8, 7, 2}) EXPECT_STREQ(at(value), "pass") << value;
  for (const int64_t value : {0, 3, 11, 16, 64}) EXPECT_STREQ(at(value), "open") << value;
  EXPECT_STREQ(at(100), "fail");
  for (const int64_t value : {3, 100}) EXPECT_STREQ(at(value, {"own-pace"}), "pass") << value;
}

TEST_F(CheckpointHealth, ACountThatWasResetShowsWithNoTrainer) {
  saved_.listing().counts.clear();
  set_counts(0);
  EXPECT_THAT(Health(saved_).faults, HasSubstr("has moments and no update"));
  set_counts(1);
  EXPECT_THAT(Health(saved_).faults, HasSubstr("more updates than its count"));
}

TEST_F(CheckpointHealth, AWeightMustBeItsMastersCast) {
  float& weight = saved_.values(1, Slot::param)[4];
  weight = std::bit_cast<float>(std::bit_cast<uint32_t>(weight) + 0x10000);
  EXPECT_THAT(Health(saved_).faults, AllOf(HasSubstr("model: "), HasSubstr("p1[4]")));

  HeldCheckpoint narrow(ShortRun({}, {.state = {.master = MasterFormat::fp16}}).step(8));
  std::swap(narrow.values(0, Slot::master), narrow.values(1, Slot::master));
  EXPECT_THAT(Health(narrow).faults, HasSubstr("not its master's cast"));
}

TEST_F(CheckpointHealth, MissingStateFailsAndAFrozenTensorMayBeDeclared) {
  saved_.remove(1, Slot::exp_avg_sq);
  EXPECT_THAT(Health(saved_, {"untrained"}).faults, HasSubstr("p1 has no exp_avg_sq"));
  saved_.remove(1, Slot::exp_avg);
  EXPECT_THAT(Health(saved_).faults, HasSubstr("--allow untrained:p1"));
  EXPECT_EQ(Health(saved_, {"untrained:p1"}).faults, "");
  saved_.listing().missing = {"rank 1's file is not there"};
  EXPECT_THAT(Health(saved_, {"untrained"}).faults, HasSubstr("rank 1's file"));
}

TEST_F(CheckpointHealth, StateOfAnotherShapeFails) {
  saved_.array(0, Slot::exp_avg) = saved_.array(2, Slot::exp_avg);
  EXPECT_THAT(Health(saved_).faults, HasSubstr("p0 is 300, and its exp_avg is 40"));
}

TEST_F(CheckpointHealth, ZeroedStateFailsOnceTheRunHasBegun) {
  std::ranges::fill(saved_.values(1, Slot::exp_avg), 0);
  EXPECT_THAT(Health(saved_).faults, HasSubstr("the exp_avg of p1 was reset"));
  for (size_t tensor = 0; tensor < 3; ++tensor) {
    for (const Slot slot : {Slot::exp_avg, Slot::exp_avg_sq})
      std::ranges::fill(saved_.values(tensor, slot), 0);
  }
  set_counts(1);
  EXPECT_THAT(Health(saved_).faults, HasSubstr("state was lost"));
  saved_.listing().counts[0].value = 0;
  const Health fresh(saved_);
  EXPECT_EQ(fresh.faults, "");
  EXPECT_THAT(fresh.findings.no_verdict, HasSubstr("no moments yet"));
}

TEST_F(CheckpointHealth, WhatItCannotJudgeIsNoVerdict) {
  HeldCheckpoint unread = saved_;
  unread.listing().unread = {{"bucket 3", "its layout is unknown"}};
  EXPECT_THAT(Health(unread).findings.no_verdict, HasSubstr("bucket 3"));
  saved_.listing().groups[0].values.algorithm = Algorithm::unknown;
  EXPECT_THAT(Health(saved_).findings.no_verdict, HasSubstr("fits no rule"));
}

TEST_F(CheckpointHealth, ReportsStateThatHasBeenThroughBf16AndCannotDecay) {
  reference::round_nearest(DType::bf16, saved_.values(0, Slot::exp_avg_sq));
  const Health slow(saved_);
  EXPECT_EQ(slow.faults, "");
  EXPECT_THAT(slow.findings.warnings,
              Contains(HasSubstr("exp_avg_sq of p0 has been through bf16")));
  EXPECT_EQ(slow.figures.tensors[0].stalled, 1);
  EXPECT_EQ(slow.figures.tensors[1].stalled, 0);
  for (const double beta2 : {0.95, 0.997}) {
    HeldCheckpoint saved(
        ShortRun({.beta2 = beta2}, {.state = {.exp_avg_sq = DType::bf16}}).step(8));
    const auto stalled = std::ranges::count_if(saved.values(0, Slot::exp_avg_sq), [&](float v) {
      return reference::nearest(DType::bf16, static_cast<float>(beta2) * v) == v;
    });
    const Health health(saved);
    EXPECT_DOUBLE_EQ(health.figures.tensors[0].stalled.value(), static_cast<double>(stalled) / 300);
    EXPECT_EQ(stalled == 0, health.findings.warnings.empty());
    EXPECT_THAT(health.findings.warnings, Not(Contains(HasSubstr("been through"))));
  }
}

TEST(CheckpointFigures, TheUpdateSizeIsThatOfTheLastStep) {
  for (const Algorithm rule : {Algorithm::adam, Algorithm::sgd, Algorithm::lion}) {
    ShortRun run({.lr = 0.01, .weight_decay = 0, .algorithm = rule},
                 {.param = DType::fp32, .state = {}});
    const std::vector<float> before = HeldCheckpoint(run.step(5)).values(0, Slot::param);
    HeldCheckpoint saved(run.step(1));
    double squares = 0;
    for (size_t i = 0; i < before.size(); ++i)
      squares += std::pow(saved.values(0, Slot::param)[i] - before[i], 2);
    const double moved = std::sqrt(squares / 300);
    EXPECT_NEAR(Health(saved).figures.tensors[0].update_rms.value(), moved, 1e-4 * moved);
  }
}

}  // namespace
}  // namespace optbench::test
