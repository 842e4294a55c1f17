// What each rule in the library inherits. Its cases come from its spec, so a new rule adds nothing
// here.
#include <fmt/format.h>
#include <gtest/gtest.h>

#include <regex>
#include <set>

#include "tests/backend/targets.h"
#include "tests/support/run_case.h"

namespace optbench::test {
namespace {

class EveryRule : public testing::TestWithParam<Algorithm> {
 protected:
  static const RuleSpec& rule() { return rule_of(GetParam()); }

  // A rule whose second moment is only fp32 has the formats tried on a first one, which its first
  // fraction turns on.
  static std::string words(std::string more) {
    if (std::ranges::any_of(rule().slots, &SlotSpec::only_fp32) &&
        more.find("moment_dtype") != std::string::npos)
      more = std::ranges::find(rule().fields, FieldSpec::Range::fraction, &FieldSpec::range)->axis +
             "=0.5 " + std::regex_replace(more, std::regex("moment_dtype"), "exp_avg_dtype");
    // The stand-in for CUDA takes long over each product and sum, and their own tests run them in
    // full. So a rule that has them leaves the CPU only in expect_to_pass_everywhere.
    std::string brief = rule().reach == Reach::element ? "" : "backend=cpu";
    // Muon iterates once, and also takes the vectors that would go to Adam.
    if (rule().reach == Reach::matrix)
      brief += " muon_num_ns_steps=1 optimizer_for=startswith:weight=muon";
    return fmt::format("optimizer={} lr=0.01 weight_decay=0.5 clip_grad=0.1 {} {}", rule().name,
                       brief, more);
  }

  // The defaults, and then each field changed alone: a flag turned round, a fraction at 0 and at
  // 0.5, and a choice at its last word.
  static std::vector<std::string> settings() {
    std::vector<std::string> all{"", "maximize=true"};
    for (const FieldSpec& field : rule().fields) {
      if (field.range == FieldSpec::Range::flag)
        all.push_back(field.axis + "=" + field.text_of(1 - field.fallback));
      if (field.range == FieldSpec::Range::fraction) all.push_back(field.axis + "=0,0.5");
      if (field.range == FieldSpec::Range::choice)
        all.push_back(field.axis + "=" + field.choices.back());
    }
    return all;
  }

  // Runs the cases on each back end and instruction set that this machine has.
  static void expect_to_pass_everywhere(const std::string& more) {
    for (const Target& target : targets()) {
      if (!target.make()) continue;
      run::RunOptions options;
      options.make_backend = [&](const suite::CaseConfig&) { return target.make(); };
      EXPECT_EQ(test::Run(words(more), {}, options).problems(), "") << target.name;
    }
  }
};

TEST_P(EveryRule, EqualsTheReferenceInEachFormat) {
  const std::string run = "checks=reference,fp32,step steps=3 model=1061 grads=wide ";
  expect_to_pass_everywhere(run +
                            "params_dtype=fp32,bf16 main_params_dtype=fp32,remainder,none "
                            "main_grads_dtype=fp32,bf16 moment_dtype=fp32,bf16");
  expect_to_pass_everywhere(
      run +
      "params_dtype=fp16 main_params_dtype=fp16 main_grads_dtype=fp16 "
      "moment_dtype=fp16,fp8 state_block=tensor,32 rounding=nearest,stochastic");
  expect_to_pass_everywhere(run + "main_params_dtype=kahan moment_dtype=8bit");
  expect_to_pass_everywhere(run + "model=33x40 fp8_param_gather=true fp8_recipe=blockwise");
}

// Tall, wide and empty matrices, one that is longer than a GPU's chunk, and a fused QKV weight.
TEST_P(EveryRule, EqualsTheReferenceOnMatrices) {
  const std::string run = "checks=reference steps=2 missing_grads=weight0 ";
  expect_to_pass_everywhere(run + "model=21x9+0x3+9x21+3x2800 view_offset=1 moment_dtype=fp32,fp8");
  expect_to_pass_everywhere(run + "model=gpt2:layers=1+hidden=6+ffn=5+heads=2+vocab=7+positions=2");
}

TEST_P(EveryRule, EqualsTheReferenceAtEachSetting) {
  for (const std::string& setting : settings())
    expect_to_pass_everywhere(
        "checks=reference,step steps=3 model=300 grads=decaying moment_dtype=fp32,fp8 " + setting);
}

// Adafactor's step is not scaled here, since these weights have an infinite RMS. One square that
// overflows spoils its whole tensor, so there is a second one.
TEST_P(EveryRule, EqualsTheReferenceOnEdgeValues) {
  expect_to_pass_everywhere(
      "checks=reference,step steps=4 model=300+3 clip_grad=0 weights=edge moment_dtype=fp32,bf16 "
      "main_grads_dtype=bf16 grads=zeros,subnormal,huge,nonfinite,sparse "
      "adafactor_scale_parameter=false");
}

TEST_P(EveryRule, ResumesToTheBit) {
  for (const std::string& setting : settings()) {
    const test::Run run(
        words("checks=reference,resume steps=4 model=300+7 missing_grads=weight1 "
              "checkpoint=file,state_dict moment_dtype=fp32,fp8 " +
              setting));
    EXPECT_EQ(run.problems(), "");
    for (const run::CaseResult& result : run.results())
      EXPECT_EQ(result.findings.find("resume")->status, verify::Status::pass) << result.test->id;
  }
}

TEST_P(EveryRule, HasOneDigestOnEachLayout) {
  const test::Run run(
      words("checks=reference,topology,replicas steps=2 microbatches=2 tp=1,2 dp=1,2 "
            "use_distributed_optimizer=true moment_dtype=bf16 rounding=stochastic"));
  EXPECT_EQ(run.problems(), "");
  std::set<std::string> digests;
  for (const run::CaseResult& result : run.results()) digests.insert(result.digest.value_or(""));
  EXPECT_EQ(run.results().size(), 4);
  ASSERT_EQ(digests.size(), 1);
  EXPECT_NE(*digests.begin(), "");
}

TEST_P(EveryRule, TrainsANetworkAsFp32Does) {
  const char* lr = rule().steps_by_lr || rule().reach == Reach::matrix ? " lr=0.001" : " lr=0.3";
  // Such a rule's step is a share of the weight's size.
  if (rule().reach == Reach::tensor) lr = " lr=0.03";
  const test::Run run(
      words("grads=backprop checks=reference,convergence max_loss_gap=0.02 steps=150 clip_grad=1 "
            "weight_decay=0 lr_decay_style=cosine muon_num_ns_steps=3") +
      lr);
  EXPECT_EQ(run.problems(), "");
  EXPECT_EQ(run.check("convergence").status, verify::Status::pass);
}

#define OPTBENCH_ALGORITHM(name) Algorithm::name,
INSTANTIATE_TEST_SUITE_P(Rules, EveryRule,
                         testing::ValuesIn({OPTBENCH_RULES_WITH_KERNELS(OPTBENCH_ALGORITHM)}),
                         [](const auto& rule) { return name_of(rule.param); });

}  // namespace
}  // namespace optbench::test
