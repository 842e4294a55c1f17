// Traces made by NumPy and PyTorch (tests/data/README.md), and those that optbench writes.
#include <gmock/gmock.h>

#include "lib/step/trace/trace_source.h"
#include "lib/verify/verifier.h"
#include "tests/support/refusal.h"
#include "tests/support/run_case.h"
#include "tests/support/temp_folder.h"

namespace optbench::test {
namespace {

using testing::HasSubstr;
using verify::Status;

std::filesystem::path sample(const std::string& name) {
  return std::filesystem::path(OPTBENCH_TEST_DATA) / "traces" / name;
}

verify::CheckResult judged(const std::filesystem::path& folder, const std::string& check) {
  ThreadPool pool(2);
  const subject::Trace trace(folder);
  subject::TraceSource source(trace, pool);
  return verify::verify(source, {{check}, 0}).checks.at(0);
}

run::RunOptions recording_into(const TempFolder& folder) {
  run::RunOptions options;
  options.trace = folder.path();
  return options;
}

TEST(Trace, TheReferenceEqualsNumPyBitForBit) {
  for (const char* name : {"ok-contract", "ok-contract-bf16-moments"}) {
    const verify::CheckResult result = judged(sample(name), "reference");
    EXPECT_EQ(result.status, Status::pass) << name << ": " << result.reason;
    EXPECT_EQ(result.compared, 5 * 4 * (17 * 31 + 17 + 5));
  }
}

TEST(Trace, HonestOptimizersDifferInBitsButStayWithinTheBound) {
  for (const char* name : {"ok-torch-fused", "ok-torch-foreach-bf16", "ok-float-betas"}) {
    EXPECT_EQ(judged(sample(name), "reference").status, Status::fail) << name;
    const verify::CheckResult result = judged(sample(name), "step");
    EXPECT_EQ(result.status, Status::pass) << name << ": " << result.value;
    EXPECT_GT(result.value, 0.25) << name << ": the bound has become loose";
  }
}

TEST(Extent, MapsRunsOfABoxToTheLogicalTensor) {
  // Rows 1 and 2, columns 2 to 4, of 4x6; without the box's elements 0 and 4.
  const subject::Extent box({4, 6}, {1, 2}, Shape{2, 3}, subject::Ranges{{1, 4}, {5, 6}});
  std::vector<int64_t> logical;
  for (int64_t index = 0; index < box.saved(); ++index) logical.push_back(box.logical(index));
  EXPECT_THAT(logical, testing::ElementsAre(9, 10, 14, 16));
  const subject::Extent flat({4, 6}, {}, Shape{4, 6}, subject::Ranges{{10, 16}});
  using testing::FieldsAre;
  EXPECT_THAT(overlaps(box, flat), testing::ElementsAre(FieldsAre(1, 0, 1), FieldsAre(2, 4, 1)));
}

TEST(Trace, AVersion1TraceOfOursStillOpens) {
  EXPECT_EQ(judged(sample("optbench-v1"), "reference").status, Status::pass);
}

TEST(Trace, WhatARunRecordsIsJudgedAsTheRunWas) {
  for (const std::string formats :
       {"params_dtype=fp32", "amsgrad=true missing_grads=weight2 loss_scale=64",
        "sgd_params=weight0 frozen_params=weight2 moment_dtype=bf16",
        "main_params_dtype=remainder main_grads_dtype=fp16",
        "main_params_dtype=fp16 moment_dtype=fp8", "main_params_dtype=kahan moment_dtype=8bit",
        "main_params_dtype=none moment_dtype=fp16 state_block=64 rounding=stochastic"}) {
    const TempFolder folder;
    const test::Run run("model=3000+0+7x5 steps=5 clip_grad=0.1 grads=nonfinite " + formats,
                        recording_into(folder));
    EXPECT_EQ(subject::trace_files(folder.path()).size(), 5);
    EXPECT_EQ(judged(folder.path(), "reference").status, Status::pass) << formats;
    EXPECT_EQ(judged(folder.path(), "step").value, run.check("step").value) << formats;
  }
}

TEST(Trace, RecordsOnlyTheChosenStepsAndNeverOverwrites) {
  const TempFolder folder;
  run::RunOptions options = recording_into(folder);
  options.trace_steps = subject::IterationSet("9,2-3,3-4,50");
  EXPECT_EQ(test::Run("model=10 steps=10", options).problems(), "");
  using testing::Key;
  EXPECT_THAT(subject::trace_files(folder.path()),
              testing::ElementsAre(Key(2), Key(3), Key(4), Key(9)));
  EXPECT_THAT(refusal([&] { test::Run("model=10 steps=10", options); }),
              HasSubstr("never overwritten"));
  for (const char* text : {"", "0", "3-2", "1-2-3", "x"}) {
    EXPECT_THAT(refusal([&] { subject::IterationSet{text}; }), HasSubstr("1-3,300")) << text;
  }
}

TEST(Trace, IsRefusedAtOnceIfTheDiskCannotHoldIt) {
  const TempFolder folder;
  const test::Run run("model=1000000 steps=1000000000", recording_into(folder));
  EXPECT_EQ(run.result().status, Status::error);
  EXPECT_THAT(run.result().reason, HasSubstr("--trace-steps"));
}

TEST(Trace, ALaterVersionIsRefusedByKey) {
  const TempFolder folder;
  SafetensorsWriter(folder.path() / subject::trace_file_name(1), {}, {{"optbench_trace", "2"}})
      .file()
      .create();
  EXPECT_THAT(refusal([&] { judged(folder.path(), "step"); }),
              HasSubstr("key 'optbench_trace': it is '2'"));
}

}  // namespace
}  // namespace optbench::test
