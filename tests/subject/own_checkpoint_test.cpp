// Reading optbench's own checkpoints by logical tensor, with no optimizer to load them into.
#include <gmock/gmock.h>

#include "lib/step/checkpoint/side_by_side.h"
#include "lib/subject/checkpoint/own_checkpoint.h"
#include "lib/verify/checkpoint/checkpoint_diff.h"
#include "lib/verify/checkpoint/health.h"
#include "tests/support/held_checkpoint.h"
#include "tests/support/rank_model.h"
#include "tests/support/refusal.h"
#include "tests/support/temp_folder.h"

namespace optbench::test {
namespace {

using testing::HasSubstr;
using Verdict = verify::CheckpointDifference::Verdict;

std::string failures_in(const std::filesystem::path& place) {
  ThreadPool pool(1);
  verify::Findings findings;
  verify::check_health(*subject::open_own_checkpoint(place), {}, pool, findings);
  std::string text = findings.no_verdict;
  for (const verify::CheckResult& check : findings.checks) text += check.cause;
  return text;
}

void save_sharded(const comm::Mesh& mesh, const StateFormats& formats, int steps,
                  const std::filesystem::path& folder) {
  comm::run_on_threads(mesh.world(), [&](const comm::Group& world) {
    RankModel model(world, mesh, {.formats = formats});
    for (int step = 0; step < steps; ++step) model.step();
    model.optimizer.save_checkpoint(folder);
  });
}

TEST(OwnCheckpoint, AFileReadsAsTheOptimizerHeldItInEveryFormat) {
  const TempFolder folder;
  ThreadPool pool(1);
  for (const Precision& precision : some_precisions()) {
    ShortRun run({}, precision);
    run.step(6).optimizer->save_parameter_state(folder.path() / "state");
    HeldCheckpoint held(run);
    const auto saved = subject::open_own_checkpoint(folder.path() / "state");
    EXPECT_EQ(verify::diff_checkpoints(*saved, held, pool).verdict(), Verdict::same);
    EXPECT_EQ(failures_in(folder.path() / "state"), "");
    const subject::ArrayRange inner{saved->index().tensors[0].find(Slot::exp_avg), 131, 150};
    EXPECT_THAT(
        saved->read({&inner, 1}).front(),
        testing::ElementsAreArray(std::span(held.values(0, Slot::exp_avg)).subspan(131, 150)));
  }
}

TEST(OwnCheckpoint, LayoutsOfOneRunAreTheSameAndALaterStepContinues) {
  const TempFolder folder;
  const StateFormats formats{.master = MasterFormat::remainder, .exp_avg = DType::bf16};
  save_sharded({.tp = 2, .dp = 2}, formats, 2, folder.path() / "a");
  save_sharded({.dp = 2}, formats, 2, folder.path() / "b");
  save_sharded({.tp = 4}, formats, 5, folder.path() / "c");
  const auto verdict = [&](const char* second) {
    ThreadPool pool(1);
    return verify::diff_checkpoints(*subject::open_own_checkpoint(folder.path() / "a"),
                                    *subject::open_own_checkpoint(folder.path() / second), pool)
        .verdict();
  };
  EXPECT_EQ(verdict("b"), Verdict::same);
  EXPECT_EQ(verdict("c"), Verdict::continues);
}

TEST(OwnCheckpoint, AMissingRankFailsAndADamagedOneIsRefused) {
  namespace fs = std::filesystem;
  const TempFolder folder;
  save_sharded({.tp = 2}, {.exp_avg = DType::fp8, .exp_avg_sq = DType::fp8, .block = 32}, 3,
               folder.path());
  EXPECT_EQ(failures_in(folder.path()), "");
  fs::path file;
  for (const auto& entry : fs::recursive_directory_iterator(folder.path())) {
    if (entry.path().filename() == "rank-1.safetensors") file = entry.path();
  }
  std::fstream(file, std::ios::in | std::ios::out | std::ios::binary).seekp(-3, std::ios::end)
      << "odd";
  EXPECT_THAT(refusal([&] { failures_in(folder.path()); }),
              HasSubstr("rank-1.safetensors' is corrupt"));
  fs::resize_file(file, fs::file_size(file) - 8);
  EXPECT_THAT(refusal([&] { failures_in(folder.path()); }), HasSubstr("rank-1.safetensors"));
  fs::remove(file);
  EXPECT_THAT(failures_in(folder.path()),
              HasSubstr("lists rank-1.safetensors, which is not there"));
}

TEST(OwnCheckpoint, VersionOneStillOpens) {
  for (const char* name : {"checkpoint-v1.safetensors", "sharded-checkpoint-v1"})
    EXPECT_EQ(failures_in(std::filesystem::path(OPTBENCH_TEST_DATA) / name), "") << name;
}

// Element i of each array is i modulo 2^20, plus the array's id.
class RampCheckpoint final : public subject::Checkpoint {
 public:
  std::vector<std::span<const float>> read(std::span<const subject::ArrayRange> ranges) override {
    std::vector<std::span<const float>> parts;
    size_t used = 0;
    for (const subject::ArrayRange& range : ranges) {
      const auto part = std::span(window_).subspan(used, static_cast<size_t>(range.count));
      // Only the elements that the test reads are written.
      for (int64_t i = 0; i < range.count; i += 256)
        window_.at(used + static_cast<size_t>(i)) = value_at(range.array->id, range.first + i);
      used += part.size();
      parts.emplace_back(part);
    }
    return parts;
  }

  static float value_at(int64_t id, int64_t index) {
    return static_cast<float>(index % (1 << 20) + id);
  }

 private:
  std::vector<float> window_ = std::vector<float>(kWindow);
};

TEST(SideBySide, EachElementComesOnceAndInOrderAcrossWindows) {
  RampCheckpoint checkpoint;
  const auto array = [](int64_t id, int64_t length) {
    return subject::SavedArray{"", {}, {length}, DType::fp32, {}, id};
  };
  const std::array arrays{array(0, 5), array(1, 6'000'001), array(2, 6'000'009), array(3, 0)};
  const std::vector<subject::Bundle> bundles{
      {{&checkpoint, &arrays.at(0)}},
      {{&checkpoint, &arrays.at(1)}, {&checkpoint, &arrays.at(2)}},
      {{&checkpoint, &arrays.at(3)}}};
  ThreadPool pool(2);
  std::vector<int64_t> reached(3);
  subject::for_each_window(bundles, pool, [&](std::span<const subject::Stretch> stretches) {
    for (const subject::Stretch& stretch : stretches) {
      ASSERT_EQ(stretch.first, reached[stretch.bundle]);
      ASSERT_EQ(stretch.lanes.back()[0],
                RampCheckpoint::value_at(bundles[stretch.bundle].back().array->id, stretch.first));
      reached[stretch.bundle] += std::ssize(stretch.lanes[0]);
    }
  });
  EXPECT_THAT(reached, testing::ElementsAre(5, 6'000'001, 0));
}

}  // namespace
}  // namespace optbench::test
