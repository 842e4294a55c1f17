#include "lib/suite/selection.h"

#include <gmock/gmock.h>

#include "lib/run/memory_budget.h"
#include "tests/support/refusal.h"
#include "tests/support/run_case.h"
#include "tests/support/temp_folder.h"

namespace optbench::test {
namespace {

using run::ExitStatus;
using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;
using verify::Status;

std::vector<std::string> ids_of(const std::string& words) {
  std::vector<std::string> ids;
  for (const suite::Case& test : select(words).cases) ids.push_back(test.id);
  return ids;
}

class SuiteFile : public testing::Test {
 protected:
  std::string file(const std::string& text) const {
    return folder_.write("mine.jsonc", text).string();
  }

  TempFolder folder_;
};

TEST(Selection, ListsMultiplyAndIdsHoldOnlyWhatIsNotDefault) {
  EXPECT_THAT(
      ids_of("seed=0,1 lr=1e-3,0.0010,1e-4"),
      ElementsAre("custom", "custom/seed=1", "custom/lr=0.0001", "custom/lr=0.0001,seed=1"));
  EXPECT_THAT(
      ids_of("optimizer=AdamW moment_dtype=torch.bfloat16,FP32 exp_avg_dtype=uint8"),
      ElementsAre("custom/exp_avg_dtype=fp8,exp_avg_sq_dtype=bf16", "custom/exp_avg_dtype=fp8"));
  EXPECT_THAT(ids_of("checks=step,reference"), ElementsAre("custom/checks=reference+step"));
  EXPECT_EQ(ids_of(""), ids_of("quick"));
}

TEST(Selection, TheTablesDefaultsAreCanonicalAndTheLibrarys) {
  for (const suite::Axis& axis : suite::axes()) {
    if (axis.sets.empty()) {
      EXPECT_EQ(axis.domain.canonical(axis.fallback), axis.fallback) << axis.name;
    }
  }
  const suite::CaseConfig config = suite::config_of(suite::with_defaults({}));
  EXPECT_EQ(storage_of(config.precision), storage_of({}));
  EXPECT_EQ(config.hyperparameters, Hyperparameters());
  EXPECT_EQ(config.rules.no_decay_names, GroupingRules().no_decay_names);
  EXPECT_EQ(config.precision.fp8, Fp8Recipe());
}

TEST(Selection, DropsImpossibleCombinationsUnlessNothingIsLeft) {
  const suite::Selection selection =
      select("params_dtype=bf16,fp16,fp32 main_params_dtype=remainder");
  EXPECT_EQ(selection.cases.size(), 1);
  EXPECT_THAT(selection.dropped, ElementsAre(testing::Pair(HasSubstr("needs bf16"), 2)));
  for (const char* words :
       {"params_dtype=fp32 main_params_dtype=fp16", "layers=3", "low_memory=true grads=backprop",
        "low_memory=true checks=fp32", "backend=cuda isa=scalar", "fp8_param_gather=true",
        "fp8_param_gather=true fp8_recipe=mxfp8 main_params_dtype=none",
        "grads=backprop model=tiny", "frozen_params=.", "lr_decay_style=cosine min_lr=1",
        "optimizer=sgd sgd_nesterov=true sgd_momentum=0",
        "lr_decay_style=lambda-linear cycle_lengths=50 warm_up_steps=2", "loss_scale=0",
        "lr_warmup_iters=2 lr_warmup_init=1", "end_weight_decay=0.5"}) {
    EXPECT_THAT(refusal([&] { select(words); }), HasSubstr("impossible")) << words;
  }
}

TEST(Selection, PatternsFormOneListAndKeepTheirOwnCommas) {
  EXPECT_THAT(ids_of("lr_overrides=regex:h\\.[0-9]{1,2}=1e-4,CONTAINS:wte=2"),
              ElementsAre("custom/lr_overrides=regex:h\\.[0-9]{1,2}=0.0001,wte=2"));
  EXPECT_THAT(refusal([] { select("lr_overrides=glob:h*=1"); }),
              HasSubstr("unknown match type 'glob'"));
  EXPECT_THAT(refusal([] { select("lr_overrides=wte"); }), HasSubstr("PATTERN=LR"));
}

TEST(Selection, ASettingThatChangesNothingDrawsAWarning) {
  const auto warnings = [](const std::string& words) { return select(words).cases.at(0).warnings; };
  EXPECT_THAT(warnings("lr_overrides=attn=1,c_attn=2,regex:ln_1=3"),
              ElementsAre(HasSubstr("'c_attn' matches no"), HasSubstr("'regex:ln_1'")));
  EXPECT_THAT(warnings("frozen_params=wte,nothing"),
              ElementsAre(HasSubstr("--frozen-params 'nothing'")));
  EXPECT_THAT(warnings("optimizer=sgd amsgrad=true fp8_recipe=mxfp8"),
              ElementsAre(HasSubstr("--amsgrad has no effect"), HasSubstr("--fp8-recipe")));
}

TEST(Selection, PrecisionHoldsAll32OfTheUpstreamCombinations) {
  EXPECT_EQ(suite::select_cases({{"precision"}, {}, {"*model=linear*"}}).cases.size(), 32);
}

TEST(Selection, AutoStepsReachTheHorizonWithinABudget) {
  const auto steps = [](const std::string& words) { return select(words).cases.at(0).steps; };
  EXPECT_EQ(steps("main_grads_dtype=bf16 main_params_dtype=remainder"), 100);
  EXPECT_EQ(steps("moment_dtype=bf16"), 5000);
  EXPECT_EQ(steps("main_params_dtype=none adam_beta2=0.9999 model=10"), 50'000);
  EXPECT_EQ(steps("moment_dtype=bf16 adam_beta2=0.5"), 100);
  EXPECT_EQ(steps("moment_dtype=bf16 model=gpt2"), 8);
  EXPECT_EQ(steps("model=llama3-8b"), 5);
}

TEST(Selection, ABadFlagNamesItselfAndItsChoices) {
  const auto message = [](const std::string& words) { return refusal([&] { select(words); }); };
  EXPECT_THAT(message("moment_dtype=bf17"),
              AllOf(HasSubstr("--moment-dtype"), HasSubstr("fp32, bf16, fp16, fp8")));
  for (const char* words : {"lr=nan", "lr=inf", "lr=-1", "lr=1e-3x", "lr=", "adam_beta2=1",
                            "steps=0", "steps=1.5", "seed=-1", "threads=0"}) {
    EXPECT_THAT(message(words), HasSubstr(" is not ")) << words;
  }
  EXPECT_THAT(message("quik"), HasSubstr("did you mean 'quick'"));
}

constexpr uint64_t kGiB = uint64_t{1} << 30;

TEST(Selection, ACaseKeepsTheCopiesThatItHasRoomFor) {
  using subject::Copies;
  const auto copies = [](const std::string& words, const run::FreeMemory& free) {
    return copies_that_fit(select(words).cases.at(0), free);
  };
  EXPECT_EQ(copies("model=gpt2", {7 * kGiB, {}}), Copies::state_and_gradients);
  EXPECT_EQ(copies("model=gpt2", {6 * kGiB, {}}), Copies::state);
  EXPECT_EQ(copies("model=gpt2", {4 * kGiB, {}}), Copies::none);
  EXPECT_EQ(copies("model=gpt2 low_memory=true", {7 * kGiB, {}}), Copies::none);
  EXPECT_EQ(copies("model=llama3-8b moment_dtype=fp8", {4 * kGiB, 140 * kGiB}), Copies::none);
}

TEST(Selection, ACaseThatCannotFitIsRefusedWithAChangeThatWorks) {
  const auto message = [](const std::string& words, const run::FreeMemory& free) {
    return refusal<ResourceError>([&] { copies_that_fit(select(words).cases.at(0), free); });
  };
  EXPECT_THAT(message("model=gpt2", {2 * kGiB, {}}),
              AllOf(HasSubstr("2.2 GiB of host memory"), HasSubstr("itself takes 2.1 GiB"),
                    HasSubstr("--layers 10")));
  EXPECT_EQ(message("model=gpt2 layers=10", {2 * kGiB, {}}), "(it was accepted)");
  EXPECT_THAT(message("model=gpt2 layers=11", {2 * kGiB, {}}), HasSubstr("--layers 10"));
  for (const char* words : {"subject=torch-fused", "reload_model_params=state_dict", "dp=3"})
    EXPECT_THAT(message(std::string("model=gpt2 ") + words, {3 * kGiB, {}}),
                HasSubstr("cannot be streamed, since"));
  EXPECT_THAT(message("model=gpt2", {64 * kGiB, kGiB}), HasSubstr("2.1 GiB of GPU memory"));
  EXPECT_THAT(message("model=llama3-70b", {4 * kGiB, {}}), HasSubstr("smaller --model"));
}

TEST_F(SuiteFile, FlagsOverrideCasesWhichOverrideTheTop) {
  const std::string path = file(R"({"seed": 1, "exp-avg-dtype": "bf16", // a comment
                                    "cases": [{}, {"seed": "2,3", "moment_dtype": "fp32"}]})");
  EXPECT_THAT(ids_of(path),
              ElementsAre("mine/exp_avg_dtype=bf16,seed=1", "mine/seed=2", "mine/seed=3"));
  EXPECT_THAT(ids_of(path + " seed=0 moment_dtype=fp32"), ElementsAre("mine"));
}

TEST_F(SuiteFile, AModelPathIsRelativeToTheSuite) {
  const auto config = folder_.write(
      "a, b/config.json",
      R"({"model_type": "gpt2", "vocab_size": 4, "n_embd": 2, "n_layer": 1, "n_positions": 2})");
  const std::string path = file(R"({"model": ["a, b", "tiny"]})");
  EXPECT_THAT(select(path).inputs, ElementsAre(path, config));
}

TEST_F(SuiteFile, AMistakeNamesTheFileTheKeyAndTheChoices) {
  const std::vector<std::pair<std::string, std::string>> mistakes{
      {R"({"moment_dtpe": "bf16"})", "key 'moment_dtpe': unknown key; did you mean 'moment_dtype'"},
      {R"({"cases": [{}, {"rounding": "up"}]})",
       "key 'cases[1].rounding': unknown value 'up'; the choices are nearest, stochastic"},
      {R"({"lr": []})", "key 'lr': the list is empty"},
      {R"({"lr": null})", "key 'lr': null is not a value"},
      {R"({"lr": 1, "learning_rate": 2})", "lr is given twice"},
      {R"({"cases": []})", "key 'cases': the list is empty"},
      {R"({"cases": [3]})", "key 'cases[0]': it must be an object"},
      {R"({"lr_overrides": [{"pattern": "a", "lr": 1, "match_type": "glob"}]})",
       "key 'lr_overrides': unknown match type"},
      {R"({"lr_overrides": [{"pattern": "a"}]})", "needs a 'lr'"},
      {R"({"version": 2})", "reads version 1"},
      {R"({"format": "optbench-report"})", "the only choice is optbench-suite"},
      {R"({"model": "nowhere"})", "key 'model': "},
      {R"({"xfail": [{"check": "drift"}]})", "key 'xfail[0].reason'"},
      {R"({"xfail": [{"check": "drfit", "reason": "r"}]})",
       "reference, fp32, step, rounding, drift"},
      {R"({"xfail": [{"check": "drift", "reason": "r", "lr": 1}]})",
       "key 'xfail[0].lr': unknown key"}};
  for (const auto& mistake : mistakes) {
    EXPECT_THAT(refusal([&] { select(file(mistake.first)); }),
                AllOf(HasSubstr("mine.jsonc: "), HasSubstr(mistake.second)));
  }
}

TEST_F(SuiteFile, AnExpectedFailureMustHappen) {
  const std::string path =
      file(R"({"model": 500, "steps": 20, "grads": "wide", "moment_dtype": ["fp32", "fp8"],
      "xfail": [{"check": "drift", "when": {"moment_dtype": ["bf16", "fp8"]}, "reason": "v underflows"}]})");
  const test::Run lossy(path);
  EXPECT_EQ(lossy.results().at(0).status, Status::pass);
  EXPECT_EQ(lossy.results().at(1).status, Status::xfail);
  EXPECT_EQ(exit_status(run::Summary(lossy.results()), false), ExitStatus::passed);
  EXPECT_THAT(test::Run(path + " moment_dtype=bf16 adam_beta2=0.95 steps=100").result().reason,
              HasSubstr("expects it to fail: v underflows"));
}

TEST(ExitStatus, FailureOutranksNoVerdictAndASkipIsNoPass) {
  const auto status_of = [](const std::vector<Status>& statuses, bool strict = false) {
    std::vector<run::CaseResult> results(statuses.size());
    for (size_t i = 0; i < statuses.size(); ++i) results[i].status = statuses[i];
    return exit_status(run::Summary(results), strict);
  };
  EXPECT_EQ(status_of({Status::error, Status::fail}), ExitStatus::failed);
  EXPECT_EQ(status_of({Status::error, Status::pass}), ExitStatus::no_verdict);
  EXPECT_EQ(status_of({}), ExitStatus::no_verdict);
  EXPECT_EQ(status_of({Status::skip}), ExitStatus::no_verdict);
  EXPECT_EQ(status_of({Status::skip, Status::pass}), ExitStatus::passed);
  EXPECT_EQ(status_of({Status::skip, Status::pass}, true), ExitStatus::no_verdict);
}

}  // namespace
}  // namespace optbench::test
