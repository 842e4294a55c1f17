// Which cases get a figure.
#include <gmock/gmock.h>

#include <atomic>
#include <cmath>

#include "lib/run/timing/bench_runner.h"
#include "tests/support/run_case.h"

namespace optbench::test {
namespace {

using subject::StepTimes;
using subject::Subject;
using testing::HasSubstr;
using verify::Status;

struct Tampering {
  bool spoils_state = false;
  std::function<std::optional<StepTimes>(Subject& honest)> repeat = &Subject::repeat_step;
};

class TamperedSubject final : public Subject {
 public:
  TamperedSubject(std::unique_ptr<Subject> honest, Tampering tampering)
      : honest_(std::move(honest)), tampering_(std::move(tampering)) {}

  subject::SubjectDescription describe() const override { return honest_->describe(); }
  void start() override { honest_->start(); }
  void reload(const subject::WeightsOf& weights) override { honest_->reload(weights); }
  std::unique_ptr<Subject> resumed_copy() const override { return honest_->resumed_copy(); }
  subject::StepReport step(const subject::Closure& closure) override {
    return honest_->step(closure);
  }
  std::optional<StepTimes> repeat_step() override { return tampering_.repeat(*honest_); }

  void write_weights(size_t tensor, int64_t begin, std::span<const float> values) override {
    honest_->write_weights(tensor, begin, values);
  }

  void write_gradient(size_t tensor, int64_t begin, std::span<const float> values) override {
    honest_->write_gradient(tensor, begin, values);
  }

  void read_state(size_t tensor, Slot slot, int64_t begin, std::span<float> values) const override {
    honest_->read_state(tensor, slot, begin, values);
    if (tampering_.spoils_state && slot == Slot::exp_avg_sq && values.back() != 0)
      values.back() = std::nextafter(values.back(), 1.0F);
  }

 private:
  std::unique_ptr<Subject> honest_;
  Tampering tampering_;
};

class Bench : public testing::Test {
 protected:
  const run::CaseResult& bench(const std::string& words, const Tampering& tampering = {}) {
    suite::Request request = request_of("model=2000 backend=cpu " + words);
    request.is_timed = true;
    selection_ = suite::select_cases(request);
    selection_.cases.at(0).hooks.wrap_subject = [&](std::unique_ptr<Subject> honest) {
      return std::make_unique<TamperedSubject>(std::move(honest), tampering);
    };
    run::ResultSink silent;
    results_ = run::bench_cases(selection_.cases, {}, 5, silent);
    return results_.at(0);
  }

  void expect_no_figure(const Tampering& tampering, Status status, const std::string& reason,
                        const std::string& words = "") {
    const run::CaseResult& result = bench(words, tampering);
    EXPECT_EQ(result.status, status) << result.reason;
    EXPECT_THAT(result.reason, HasSubstr(reason));
    EXPECT_FALSE(result.timing);
  }

 private:
  suite::Selection selection_;
  std::vector<run::CaseResult> results_;
};

TEST_F(Bench, AKernelThatIsOneBitOffGetsNoFigureWhateverChecksAreAskedFor) {
  expect_no_figure({.spoils_state = true}, Status::fail, "reference");
  expect_no_figure({.spoils_state = true}, Status::fail, "reference", "checks=grad_norm steps=1");
}

TEST_F(Bench, ALossyFormatGetsOneEvenWhereItsDriftFails) {
  const run::CaseResult& result = bench("moment_dtype=fp8 checks=drift max_drift=1e-9 steps=5");
  EXPECT_EQ(result.status, Status::fail);
  EXPECT_TRUE(result.timing);
}

TEST_F(Bench, StepsThatDoNothingGetNone) {
  expect_no_figure({.repeat = [](Subject&) { return StepTimes{1e-9}; }}, Status::error,
                   "changed no weight");
}

TEST_F(Bench, NorDoesASubjectThatStopsLate) {
  const auto stops = [count = 0](Subject& honest) mutable {
    return ++count < 7 ? honest.repeat_step() : StepTimes{1e-9};
  };
  expect_no_figure({.repeat = stops}, Status::error, "changed no weight");
}

TEST_F(Bench, NorOneWhoseStateTurnsToNan) {
  const auto blows_up = [count = 0](Subject& honest) mutable {
    if (++count == 7) honest.write_gradient(0, 0, std::vector{std::nanf("")});
    return honest.repeat_step();
  };
  expect_no_figure({.repeat = blows_up}, Status::error, "not finite", "clip_grad=0");
}

TEST_F(Bench, ADynamicScaleStartsWhereTheCheckLeftIt) {
  const run::CaseResult& result =
      bench("loss_scale=dynamic params_dtype=fp16 main_grads_dtype=fp16");
  EXPECT_TRUE(result.timing) << result.reason;
}

TEST_F(Bench, OneUpdateIsTooFewToJudgeBy) {
  int figures = 0;
  for (int steps = 3; steps < 20 && figures == 0; ++steps) {
    const run::CaseResult& result = bench(
        "loss_scale=dynamic initial_loss_scale=16777216 params_dtype=fp16 main_grads_dtype=fp16 "
        "steps=" +
        std::to_string(steps));
    if (!result.timing) continue;
    EXPECT_EQ(steps - result.findings.skipped_steps, 2);
    ++figures;
  }
  EXPECT_EQ(figures, 1);
}

TEST_F(Bench, AStepHasANormOnlyWithAReason) {
  constexpr size_t kNorm = 3;
  EXPECT_FALSE(bench("clip_grad=0").timing.value().phase_seconds(kNorm));
  EXPECT_TRUE(bench("clip_grad=0 loss_scale=1024").timing.value().phase_seconds(kNorm));
}

TEST_F(Bench, SkippedStepsGetNone) {
  const auto skips = [](Subject& honest) {
    return StepTimes{honest.repeat_step().value().seconds, {}, true};
  };
  expect_no_figure({.repeat = skips}, Status::error, "was skipped");
}

TEST_F(Bench, ATimeOfZeroIsNoFigure) {
  const auto untimed = [](Subject& honest) {
    return StepTimes{0, honest.repeat_step().value().phases};
  };
  expect_no_figure({.repeat = untimed}, Status::error, "not above zero");
}

TEST_F(Bench, ASubjectThatCannotBeTimedIsASkip) {
  expect_no_figure({.repeat = [](Subject&) { return std::nullopt; }}, Status::skip,
                   "cannot be timed");
}

TEST_F(Bench, AnExceptionInALaterRoundIsThatCasesError) {
  const auto fails = [count = 0](Subject& honest) mutable {
    if (++count == 5) throw std::runtime_error("out of luck");
    return honest.repeat_step();
  };
  expect_no_figure({.repeat = fails}, Status::error, "out of luck");
}

TEST(BenchOverRanks, TimesTheAssemblyThatItChecked) {
  suite::Request request = request_of("model=2000 backend=cpu dp=2");
  request.is_timed = true;
  suite::Selection selection = suite::select_cases(request);
  std::atomic<int> sums = 0;
  selection.cases.at(0).hooks.finalize_gradients = [&](optim::GradientFinaliser& gradients) {
    gradients.sum_over_data_parallel();
    gradients.scale(0.5);
    ++sums;
  };
  run::ResultSink silent;
  const run::CaseResult result = run::bench_cases(selection.cases, {}, 5, silent).at(0);
  EXPECT_TRUE(result.timing) << result.reason;
  // Each of two ranks takes three checked steps, a first one, two to warm up, and five timed ones.
  EXPECT_EQ(sums, 2 * (3 + 1 + 2 + 5));
}

}  // namespace
}  // namespace optbench::test
