// For each check, a wrong result that it must fail, planted between the library and the harness.
#include <gmock/gmock.h>

#include <cmath>
#include <limits>

#include "lib/report/json_report.h"
#include "lib/report/saved_report.h"
#include "lib/report/terminal/case_table.h"
#include "tests/support/device_model.h"
#include "tests/support/run_case.h"

namespace optbench::test {
namespace {

using subject::StepReport;
using subject::Subject;
using testing::HasSubstr;
using testing::Not;
using verify::Status;

// Writes the gradients, and then updates unless told not to.
using Step = std::function<StepReport(bool updates)>;

struct Fault {
  // Changes a value as it is read. Step 0 is the initial state.
  std::function<float(int64_t step, Slot slot, int64_t index, float value)> on_read = nullptr;
  std::function<StepReport(int64_t step, const Step& honest)> on_step = nullptr;
  bool after_resume = false;  // only in the copy that loads a checkpoint
};

class FaultySubject final : public Subject {
 public:
  FaultySubject(std::unique_ptr<Subject> honest, Fault fault)
      : honest_(std::move(honest)), fault_(std::move(fault)) {}

  subject::SubjectDescription describe() const override { return honest_->describe(); }
  void start() override { honest_->start(); }

  void write_weights(size_t tensor, int64_t begin, std::span<const float> values) override {
    honest_->write_weights(tensor, begin, values);
  }

  void write_gradient(size_t tensor, int64_t begin, std::span<const float> values) override {
    honest_->write_gradient(tensor, begin, values);
  }

  StepReport step(const subject::Closure& closure) override {
    ++step_;
    if (!fault_.on_step || fault_.after_resume) return honest_->step(closure);
    return fault_.on_step(step_, [&](bool updates) {
      if (updates) return honest_->step(closure);
      closure();
      return StepReport();
    });
  }

  void reload(const subject::WeightsOf& weights) override { honest_->reload(weights); }

  std::unique_ptr<Subject> resumed_copy() const override {
    auto copy = std::make_unique<FaultySubject>(honest_->resumed_copy(), fault_);
    copy->fault_.after_resume = false;
    copy->step_ = step_;
    return copy;
  }

  void read_state(size_t tensor, Slot slot, int64_t begin, std::span<float> values) const override {
    honest_->read_state(tensor, slot, begin, values);
    if (!fault_.on_read || fault_.after_resume) return;
    for (float& value : values) value = fault_.on_read(step_, slot, begin++, value);
  }

 private:
  std::unique_ptr<Subject> honest_;
  Fault fault_;
  int64_t step_ = 0;
};

Run run_with(const Fault& fault, const std::string& words = "",
             const run::RunOptions& options = {}) {
  subject::FaultHooks hooks;
  hooks.wrap_subject = [&](std::unique_ptr<Subject> honest) {
    return std::make_unique<FaultySubject>(std::move(honest), fault);
  };
  return {"model=5001 steps=6 clip_grad=0.25 backend=cpu " + words, hooks, options};
}

// Changes the last element of one slot at one step.
Fault at_last_element(int64_t when, Slot where, float (*change)(float)) {
  return {[=](int64_t step, Slot slot, int64_t index, float value) {
    return step == when && slot == where && index == 5000 ? change(value) : value;
  }};
}

float next_float(float value) { return std::nextafter(value, 1.0F); }
float not_a_number(float /*value*/) { return std::numeric_limits<float>::quiet_NaN(); }
float infinite(float value) { return value * std::numeric_limits<float>::infinity(); }
float half_more(float value) { return value * 1.5F; }

TEST(Checks, AllPassAnHonestSubject) {
  const test::Run run = run_with({});
  for (const char* name : {"reference", "fp32", "step", "drift", "grad_norm", "resume"})
    EXPECT_EQ(run.check(name).status, Status::pass) << name;
  EXPECT_EQ(run.check("reference").compared, (6 + 1) * 4 * 5001);
  EXPECT_EQ(run.check("step").compared, 6 * 3 * 5001);
  EXPECT_EQ(run.warnings(), "");
}

TEST(Checks, ARefusalAfterTheFirstStepIsAnErrorAndHidesNoFailure) {
  const auto refusing_at = [](int64_t when, Fault fault = {}) {
    fault.on_step = [=](int64_t step, const Step& honest) {
      if (step == when) throw subject::Unsupported("no such kernel");
      return honest(true);
    };
    return fault;
  };
  EXPECT_EQ(run_with(refusing_at(1)).result().status, Status::skip);
  EXPECT_EQ(run_with(refusing_at(2)).result().status, Status::error);
  const test::Run run = run_with(refusing_at(3, at_last_element(2, Slot::exp_avg, &half_more)));
  EXPECT_EQ(run.result().status, Status::fail);
  EXPECT_THAT(run.warnings(), HasSubstr("gave up at step 3: no such kernel"));
}

TEST(Checks, BitwiseOnesFindOneUlpInAnySlotAndSayWhere) {
  for (const Slot slot : kAdamSlots) {
    const test::Run run = run_with(at_last_element(4, slot, &next_float));
    EXPECT_EQ(run.result().status, Status::fail);
    for (const char* name : {"reference", "fp32"}) {
      const verify::Failure failure = run.check(name).failure.value();
      EXPECT_EQ(std::tuple(failure.step, failure.tensor, failure.index, failure.state),
                std::tuple(4, "weight", 5000, name_of(slot)));
      EXPECT_EQ(failure.actual, next_float(static_cast<float>(failure.expected)));
    }
  }
}

TEST(Checks, ReferenceFindsAWrongInitialState) {
  const test::Run run =
      run_with(at_last_element(0, Slot::master, &next_float), "main_params_dtype=fp16");
  EXPECT_EQ(run.check("reference").failure.value().state, "initial master");
}

TEST(Checks, ReferenceFindsAFaultWithoutKeepingState) {
  const std::string words =
      "low_memory=true moment_dtype=fp8 state_block=32 rounding=stochastic grads=nonfinite";
  EXPECT_EQ(run_with({}, words).problems(), "");
  EXPECT_EQ(run_with(at_last_element(5, Slot::exp_avg, &next_float), words)
                .check("reference")
                .failure.value()
                .step,
            5);
}

run::RunOptions with_room_for(subject::Copies copies) {
  run::RunOptions options;
  options.most_copies = copies;
  return options;
}

TEST(Checks, GiveTheSameReportWithAnyRoomForCopies) {
  using subject::Copies;
  for (const std::string words :
       {"", "main_params_dtype=fp16 moment_dtype=fp8 rounding=stochastic grads=nonfinite",
        "main_grads_dtype=fp16 loss_scale=dynamic initial_loss_scale=1e9 microbatches=2",
        "main_params_dtype=none lr=1e-6", "optimizer=adafactor",
        "dp=2 use_distributed_optimizer=true moment_dtype=fp16"}) {
    const auto report_with = [&](Copies copies) {
      const test::Run run(
          "model=2100+9x7 steps=4 clip_grad=0.25 backend=cpu grads=gaussian " + words,
          with_room_for(copies));
      run::CaseResult result = run.result();
      EXPECT_TRUE(result.digest) << words << result.reason;
      const size_t notes = std::erase_if(result.findings.warnings, [](const std::string& warning) {
        return warning.find("was streamed") != std::string::npos;
      });
      EXPECT_EQ(notes, copies == Copies::none ? 1 : 0);
      result.seconds = 0;
      return report::report_text(report::case_json(result));
    };
    const std::string roomy = report_with(Copies::state_and_gradients);
    EXPECT_EQ(report_with(Copies::state), roomy) << words;
    EXPECT_EQ(report_with(Copies::none), roomy) << words;
  }
}

TEST(Checks, AStreamedRunFindsAWrongFirstStateAndAWrongStep) {
  const run::RunOptions streamed = with_room_for(subject::Copies::none);
  const test::Run first = run_with(at_last_element(0, Slot::master, &next_float),
                                   "main_params_dtype=fp16 steps=2", streamed);
  EXPECT_EQ(first.check("reference").failure.value().state, "initial master");
  const test::Run later =
      run_with(at_last_element(3, Slot::exp_avg, &half_more), "steps=3", streamed);
  for (const char* name : {"reference", "fp32", "step"})
    EXPECT_EQ(later.check(name).failure.value().step, 3) << name;
}

TEST(Checks, StepFindsAWrongNanOrInfiniteValueInEveryFormat) {
  for (const char* formats :
       {"", "moment_dtype=bf16 main_params_dtype=remainder",
        "moment_dtype=fp16 main_params_dtype=fp16", "moment_dtype=8bit main_params_dtype=kahan",
        "moment_dtype=fp8 state_block=32 rounding=stochastic"}) {
    for (const Slot slot : kAdamSlots) {
      for (const auto change : {&half_more, &not_a_number, &infinite}) {
        const verify::CheckResult result =
            run_with(at_last_element(6, slot, change), formats).check("step");
        EXPECT_EQ(result.status, Status::fail) << formats << " " << name_of(slot);
        EXPECT_EQ(result.failure.value().index, 5000);
      }
    }
  }
}

TEST(Checks, StepFindsANumberWhereThereShouldBeNone) {
  const Fault hides_nans{[](int64_t step, Slot, int64_t, float value) {
    return step == 6 && std::isnan(value) ? 0 : value;
  }};
  EXPECT_EQ(run_with(hides_nans, "weights=edge params_dtype=fp32").check("step").status,
            Status::fail);
}

TEST(Checks, StateThatChangesOnASkippedStepFails) {
  const test::Run run = run_with(at_last_element(4, Slot::exp_avg, &next_float), "grads=nonfinite");
  EXPECT_EQ(run.check("reference").failure.value().step, 4);
  EXPECT_EQ(run.check("step").status, Status::fail);
}

TEST(Checks, ASubjectThatDoesNothingFailsAllButTheUpstreamCheck) {
  const float norm = static_cast<float>(run_with({}).result().findings.first_grad_norm.value());
  const test::Run run = run_with({.on_step = [=](int64_t, const Step& honest) {
    honest(false);
    return StepReport{false, norm};
  }});
  for (const char* name : {"reference", "fp32", "step", "drift", "movement"}) {
    EXPECT_EQ(run.check(name).status, Status::fail) << name;
  }
  EXPECT_EQ(run.check("drift").value, 1);
  EXPECT_EQ(run.check("grad_norm").status, Status::pass);
}

TEST(Checks, AWrongOrMissingNormFails) {
  const auto reporting = [](std::optional<float> factor) {
    return Fault{.on_step = [=](int64_t, const Step& honest) {
      const float norm = honest(true).grad_norm.value();
      return StepReport{false, factor ? std::optional(norm * *factor) : std::nullopt};
    }};
  };
  EXPECT_EQ(run_with(reporting(1.0005F)).check("grad_norm").status, Status::pass);
  EXPECT_EQ(run_with(reporting(1.0005F)).check("reference").failure.value().state, "grad_norm");
  EXPECT_EQ(run_with(reporting(1.002F)).check("grad_norm").status, Status::fail);
  EXPECT_EQ(run_with(reporting(not_a_number(0))).check("grad_norm").status, Status::fail);
  EXPECT_EQ(run_with(reporting(std::nullopt)).check("grad_norm").status, Status::fail);
}

TEST(Checks, FindFaultsInSgdAmsgradAndFp8Parameters) {
  for (const auto& [words, slot] : {std::pair{"optimizer=sgd", Slot::momentum_buffer},
                                    {"optimizer=sgd sgd_momentum=0", Slot::master},
                                    {"amsgrad=true", Slot::max_exp_avg_sq},
                                    {"fp8_param_gather=true fp8_recipe=mxfp8", Slot::param},
                                    {"missing_grads=weight", Slot::exp_avg}}) {
    const test::Run run =
        run_with(at_last_element(6, slot, [](float value) { return value * 1.001F; }), words);
    for (const char* name : {"reference", "fp32", "step"})
      EXPECT_EQ(run.check(name).failure.value().state, name_of(slot)) << words;
  }
  const Fault thaws{[](int64_t step, Slot, int64_t index, float value) {
    return step == 2 && index == 6000 ? next_float(value) : value;
  }};
  EXPECT_EQ(run_with(thaws, "model=5+6001 frozen_params=weight1")
                .check("reference")
                .failure.value()
                .tensor,
            "weight1");
}

TEST(Checks, ResumeFindsACopyThatDiffersByOneUlp) {
  Fault fault = at_last_element(5, Slot::exp_avg_sq, &next_float);
  fault.after_resume = true;
  const test::Run run = run_with(fault);
  EXPECT_EQ(run.check("reference").status, Status::pass);
  EXPECT_EQ(run.check("resume").failure.value().state, "resumed exp_avg_sq");
  EXPECT_EQ(run_with({}, "checks=resume").result().status, Status::skip);
}

TEST(Checks, AWrongLossScaleOrCountOfZerosFails) {
  const auto reporting = [](void (*change)(StepReport&)) {
    return Fault{.on_step = [=](int64_t, const Step& honest) {
      StepReport report = honest(true);
      change(report);
      return report;
    }};
  };
  EXPECT_EQ(run_with({}, "model=mlp grads=backprop").check("loss").status, Status::pass);
  EXPECT_EQ(run_with(reporting([](StepReport& r) { r.loss = r.loss.value() * 1.002; }),
                     "model=mlp grads=backprop")
                .check("loss")
                .status,
            Status::fail);
  EXPECT_EQ(run_with(reporting([](StepReport& r) { r.loss_scale = 2; }))
                .check("reference")
                .failure.value()
                .state,
            "loss_scale");
  EXPECT_EQ(run_with(reporting([](StepReport& r) { r.num_zeros = 1; }))
                .check("reference")
                .failure.value()
                .state,
            "num_zeros");
  EXPECT_THAT(run_with({}, "main_grads_dtype=fp16 loss_scale=dynamic").result().reason,
              HasSubstr("every step was skipped"));
}

TEST(Checks, DriftFailsOnOneNanWeight) {
  const verify::CheckResult result =
      run_with(at_last_element(6, Slot::master, &not_a_number)).check("drift");
  EXPECT_EQ(result.status, Status::fail);
  EXPECT_EQ(result.failure.value().index, 5000);
}

TEST(Checks, DriftNamesItsCauses) {
  const auto causes = [](const std::string& words, const std::string& state) {
    const test::Run run("backend=cpu model=1024 clip_grad=0 checks=drift " + words);
    EXPECT_THAT(run.check("drift").reason, HasSubstr(state));
    const auto& all = run.result().findings.drift.value().overall.causes;
    return std::map<std::string, verify::Causes>(all.begin(), all.end()).at(state);
  };
  const verify::Causes undecayed =
      causes("exp_avg_sq_dtype=bf16 grads=decaying steps=2000", "exp_avg_sq");
  EXPECT_GT(undecayed.stalled, 0.5);
  EXPECT_GT(undecayed.bias, 0.5);
  EXPECT_GT(causes("exp_avg_sq_dtype=fp8 grads=wide steps=100", "exp_avg_sq").underflowed, 0.3);
  EXPECT_GT(causes("main_params_dtype=none lr=1e-5 steps=100", "param").stalled, 0.8);
  EXPECT_GT(causes("exp_avg_sq_dtype=fp8 grads=huge steps=100", "exp_avg_sq").saturated, 0.005);
  EXPECT_GT(
      causes("main_grads_dtype=fp16 grads=subnormal adam_eps=1e-30 steps=5", "grad").underflowed,
      0.99);
  EXPECT_GT(causes("main_grads_dtype=fp16 grads=huge steps=5", "grad").saturated, 0.03);
}

TEST(Checks, ARunThatShowsNothingIsNotAPass) {
  EXPECT_THAT(run_with({}, "grads=nonfinite steps=1").result().reason,
              HasSubstr("every step was skipped"));
  EXPECT_THAT(run_with({}, "main_params_dtype=none lr=1e-12 checks=reference").result().reason,
              HasSubstr("no weight moved"));
  EXPECT_EQ(run_with({}, "checks=grad_norm").result().status, Status::skip);
  EXPECT_EQ(run_with({}, "checks=fp32 moment_dtype=bf16").result().status, Status::skip);
  EXPECT_EQ(run_with({}, "checks=drift lr=0").result().status, Status::skip);
}

TEST(Checks, APassSaysWhatItCouldNotSee) {
  EXPECT_THAT(run_with({}, "lr=1e-6").warnings(), HasSubstr("weight decay not verified"));
  EXPECT_THAT(run_with({}, "clip_grad=1").warnings(), HasSubstr("clipping not checked"));
  EXPECT_THAT(run_with({}, "main_params_dtype=none lr=1e-5").warnings(),
              HasSubstr("% of weights cannot move"));
  EXPECT_THAT(run_with({}, "grads=sparse adam_eps=0").warnings(),
              HasSubstr("ended infinite or NaN"));
  EXPECT_THAT(run_with({}, "params_dtype=fp16 lr=1e6 weight_decay=0").warnings(),
              HasSubstr("ended infinite or NaN"));
  EXPECT_THAT(run_with({}, "low_memory=true moment_dtype=bf16").warnings(),
              HasSubstr("drift not checked"));
  EXPECT_THAT(run_with({}, "checks=reference").warnings(), HasSubstr("step not checked"));
  EXPECT_EQ(run_with({}, "checks=step,fp32 moment_dtype=bf16").check("fp32").status, Status::skip);
  EXPECT_THAT(run_with({}, "checks=step,loss").warnings(), HasSubstr("loss not checked"));
  EXPECT_THAT(run_with({}, "checks=step,resume steps=1").warnings(),
              HasSubstr("resume not checked"));
  EXPECT_THAT(run_with({}, "loss_scale=dynamic").warnings(), HasSubstr("scale never changed"));
  EXPECT_THAT(run_with({}, "lr_decay_style=lambda-linear").warnings(),
              HasSubstr("lr decay not checked"));
  EXPECT_THAT(run_with({}, "lr_decay_style=wsd lr_decay_iters=50").warnings(),
              HasSubstr("lr decay not checked"));
  EXPECT_THAT(run_with({}, "sgd_params=weight").warnings(), HasSubstr("leaves no tensor"));
  const test::Run diverged = run_with({}, "model=mlp grads=backprop lr=1e30 max_loss_gap=0.01");
  EXPECT_THAT(diverged.warnings(),
              testing::AllOf(HasSubstr("diverged"), HasSubstr("5 of 6 steps were skipped")));
  EXPECT_EQ(diverged.check("convergence").status, Status::fail);
  EXPECT_THAT(run_with({}, "lr=0").result().reason, HasSubstr("the update was not verified"));
  EXPECT_THAT(run_with({}, "moment_dtype=bf16").warnings(), HasSubstr("6 updates of the 5,000"));
  EXPECT_THAT(
      run_with(
          {},
          "model=512 moment_dtype=bf16 adam_beta2=0.998 steps=2500 grads=decaying max_drift=1e3")
          .warnings(),
      HasSubstr("still rising"));
  EXPECT_THAT(run_with({}, "moment_dtype=bf16 adam_beta2=0.95 steps=100").warnings(),
              Not(HasSubstr("drift")));
}

TEST(Checks, AnExceptionIsThatCasesErrorAndTheRunGoesOn) {
  int calls = 0;
  const Fault crash{.on_step = [&](int64_t, const Step& honest) {
    if (calls++ == 0) throw std::runtime_error("the device fell off the bus");
    return honest(true);
  }};
  const test::Run run = run_with(crash, "seed=1,2");
  EXPECT_EQ(run.results().at(0).reason, "the device fell off the bus");
  EXPECT_EQ(run.results().at(1).status, Status::pass);
  EXPECT_EQ(exit_status(run::Summary(run.results()), false), run::ExitStatus::no_verdict);
}

TEST(CheckTable, EveryCheckThatIsNamedEitherRunsOrSaysWhatItNeeds) {
  for (const std::string& name : verify::check_names()) {
    const test::Run run = run_with({}, "checks=step," + name);
    const verify::CheckResult& check = run.check(name);
    EXPECT_EQ(check.status, run.result().test->config.runs(name) ? Status::pass : Status::skip)
        << name;
    if (check.status == Status::pass) continue;
    EXPECT_THAT(check.reason, testing::StartsWith("it needs ")) << name;
    EXPECT_EQ(run.result().has_no_verdict, name == "loss" || name == "convergence") << name;
  }
}

TEST(CheckTable, ABoundReadsOkUntilItIsExceeded) {
  const test::Run honest = run_with({}, "checks=step");
  EXPECT_GT(honest.check("step").value, 0.1);
  EXPECT_EQ(report::check_text(honest.result(), "step"), "ok");
  const test::Run wrong = run_with(at_last_element(3, Slot::exp_avg, &half_more), "checks=step");
  EXPECT_THAT(report::check_text(wrong.result(), "step"), testing::MatchesRegex("[0-9].*!"));
}

TEST(Unchecked, ComesBackFromAReportAsItWasFound) {
  const test::Run run = run_with({}, "lr=1e-6 clip_grad=100 lr_decay_style=wsd lr_decay_iters=50");
  const std::vector<verify::Unchecked>& found = run.result().findings.unchecked;
  ASSERT_EQ(found.size(), 3);
  report::Document entry = report::case_json(run.result());
  for (const bool is_old_report : {false, true}) {
    if (is_old_report) entry.erase("not_checked");
    const auto read = report::result_in(entry, *run.result().test).findings.unchecked;
    ASSERT_EQ(read.size(), found.size());
    for (size_t index = 0; index < read.size(); ++index) {
      EXPECT_EQ(read[index].text(), found[index].text());
      EXPECT_EQ(read[index].kind, found[index].kind);
    }
  }
}

}  // namespace
}  // namespace optbench::test
