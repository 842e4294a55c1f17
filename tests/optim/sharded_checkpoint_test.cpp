#include <gmock/gmock.h>

#include <csignal>
#include <fstream>

#include "lib/core/hasher.h"
#include "lib/core/io/file.h"
#include "lib/subject/watched_group.h"
#include "tests/support/rank_model.h"
#include "tests/support/refusal.h"
#include "tests/support/temp_folder.h"

namespace optbench::test {
namespace {

namespace fs = std::filesystem;
using comm::Group;
using optim::ShardingType;
using testing::HasSubstr;

const optim::Options kOptions{.formats = {.exp_avg = DType::bf16, .rounding = Rounding::stochastic},
                              .seed = 5};

void save_after(int steps, const comm::Mesh& mesh, const fs::path& folder,
                ShardingType type = ShardingType::fully_sharded_model_space,
                const subject::Watcher& watcher = nullptr) {
  comm::run_on_threads(mesh.world(), [&](const Group& world) {
    RankModel model(watcher ? std::make_shared<subject::WatchedGroup>(world, watcher) : world, mesh,
                    kOptions);
    for (int step = 0; step < steps; ++step) model.step();
    model.optimizer.save_checkpoint(folder, type);
  });
}

// Loads under dp 3, takes a step, and expects what an uninterrupted run has.
void expect_resumes_from(int steps, const fs::path& folder) {
  comm::run_on_threads(3, [&](const Group& world) {
    const Group alone = world->split("alone", world->rank(), 0);
    RankModel straight(alone, {}, kOptions);
    for (int step = 0; step <= steps; ++step) straight.step();
    RankModel resumed(world, {.dp = 3}, kOptions,
                      {.sharded = true, .finalize_gradients = [](optim::GradientFinaliser&) {}});
    resumed.optimizer.load_checkpoint(folder);
    EXPECT_EQ(resumed.optimizer.local().applied_steps(), steps);
    resumed.step();
    EXPECT_EQ(resumed.weights(0), straight.weights(0));
    EXPECT_EQ(resumed.weights(1), straight.weights(1));
  });
}

// It must also change nothing.
std::string refusal_to_load(const fs::path& folder, const comm::Mesh& mesh = {.dp = 2},
                            const optim::Options& options = kOptions) {
  std::string message;
  comm::run_on_threads(mesh.world(), [&](const Group& world) {
    RankModel model(world, mesh, options);
    const std::vector<float> before = model.weights(0);
    const std::string own = refusal([&] { model.optimizer.load_checkpoint(folder); });
    EXPECT_THAT(own, HasSubstr("cannot load"));
    EXPECT_EQ(model.weights(0), before);
    EXPECT_EQ(model.optimizer.local().applied_steps(), 0);
    if (world->rank() == 0) message = own;
  });
  return message;
}

std::vector<fs::path> shard_files(const fs::path& folder) {
  std::vector<fs::path> files;
  for (const fs::directory_entry& entry : fs::recursive_directory_iterator(folder)) {
    if (entry.path().extension() == ".safetensors") files.push_back(entry.path());
  }
  std::sort(files.begin(), files.end());
  return files;
}

// The sample's moments were rounded by version 1's random stream, so no run of today has them. The
// next weights do not depend on the stream, and the hash is of those of the run that saved it.
TEST(ShardedCheckpoint, VersionOneStillLoads) {
  comm::run_on_threads(3, [&](const Group& world) {
    RankModel resumed(world, {.dp = 3}, kOptions,
                      {.sharded = true, .finalize_gradients = [](optim::GradientFinaliser&) {}});
    resumed.optimizer.load_checkpoint(fs::path(OPTBENCH_TEST_DATA) / "sharded-checkpoint-v1");
    EXPECT_EQ(resumed.optimizer.local().applied_steps(), 2);
    resumed.step();
    Hasher hasher;
    for (const std::vector<float>& weights : {resumed.weights(0), resumed.weights(1)})
      hasher.add(std::as_bytes(std::span(weights)));
    EXPECT_EQ(hasher.hex(), "4a1469d808ec5d96efd77717b1627018");
  });
}

TEST(ShardedCheckpoint, ASaveReplacesTheLastAndLeavesOtherFilesAlone) {
  const TempFolder folder;
  folder.write("shards-of-mine/notes", "mine");
  save_after(1, {.tp = 2, .dp = 2}, folder.path());
  save_after(2, {.dp = 2}, folder.path(), ShardingType::dp_zero_gather_scatter);
  EXPECT_EQ(shard_files(folder.path()).size(), 1);
  EXPECT_TRUE(fs::exists(folder.path() / "shards-of-mine/notes"));
  expect_resumes_from(2, folder.path());
}

TEST(ShardedCheckpointDeathTest, AKillAtAnyPointOfASaveLeavesOneWholeCheckpoint) {
  for (const std::string_view moment : {"the name of a checkpoint", "the writing of a checkpoint",
                                        "the listing of a checkpoint", "the end of a checkpoint"}) {
    const TempFolder folder;
    save_after(1, {.tp = 2}, folder.path());
    const subject::Watcher killer = [&](const subject::Call& call,
                                        const std::function<void()>& proceed) {
      if (call.what == moment && call.world_rank == 0) std::raise(SIGKILL);
      proceed();
    };
    EXPECT_EXIT(
        save_after(2, {.tp = 2}, folder.path(), ShardingType::fully_sharded_model_space, killer),
        testing::KilledBySignal(SIGKILL), "");
    expect_resumes_from(moment == "the end of a checkpoint" ? 2 : 1, folder.path());
  }
}

TEST(ShardedCheckpoint, OneRanksFailedWriteFailsTheSaveOnAllAndKeepsTheLast) {
  const TempFolder folder;
  save_after(1, {.tp = 2}, folder.path());
  const fs::path old_shards = shard_files(folder.path()).front().parent_path();
  const subject::Watcher obstruct = [&](const subject::Call& call,
                                        const std::function<void()>& proceed) {
    proceed();
    if (call.what != "the name of a checkpoint" || call.world_rank != 1) return;
    for (const fs::directory_entry& entry : fs::directory_iterator(folder.path())) {
      if (entry.is_directory() && entry.path() != old_shards)
        fs::create_directories(entry.path() / "rank-1.safetensors/x");
    }
  };
  EXPECT_THAT(refusal<comm::RankError>([&] {
                save_after(2, {.tp = 2}, folder.path(), ShardingType::fully_sharded_model_space,
                           obstruct);
              }),
              HasSubstr("rank 1: cannot write"));
  EXPECT_EQ(shard_files(folder.path()).size(), 2);
  expect_resumes_from(1, folder.path());
}

TEST(ShardedCheckpoint, WhatDoesNotFitIsRefusedOnAllRanks) {
  const TempFolder folder;
  EXPECT_THAT(refusal_to_load(folder.path()), HasSubstr("checkpoint.json"));
  save_after(1, {.tp = 2, .dp = 2}, folder.path(), ShardingType::dp_zero_gather_scatter);
  EXPECT_THAT(refusal_to_load(folder.path()),
              HasSubstr("can change only dp and cp, not tp from 2 to 1"));
  EXPECT_THAT(refusal_to_load(folder.path(), {.tp = 2}, {}), HasSubstr("was saved as"));
  comm::run_on_threads(2, [&](const Group& world) {
    optim::DistributedOptimizer smaller(backend::make_cpu_backend({1, ""}),
                                        comm::make_process_groups(world, {.tp = 2}),
                                        {{"norm", {40}, DType::bf16}}, {{}}, kOptions);
    EXPECT_THAT(refusal([&] { smaller.load_checkpoint(folder.path()); }),
                HasSubstr("no rank has its parameter 'matrix'"));
  });
}

TEST(ShardedCheckpoint, DamageIsRefusedByName) {
  const TempFolder folder;
  save_after(1, {.tp = 2}, folder.path());
  const fs::path last = shard_files(folder.path()).back();
  std::fstream(last, std::ios::in | std::ios::out | std::ios::binary)
      .seekp(-1, std::ios::end)
      .put('\x55');
  EXPECT_THAT(refusal_to_load(folder.path()), HasSubstr("the checksum of 'matrix' does not match"));
  fs::remove(last);
  EXPECT_THAT(refusal_to_load(folder.path()), HasSubstr("No such file"));

  const std::string manifest = read_text(folder.path() / "checkpoint.json", 1 << 20);
  const auto with = [&](const std::string& old_text, const std::string& new_text) {
    folder.write("checkpoint.json",
                 std::string(manifest).replace(manifest.find(old_text), old_text.size(), new_text));
    return refusal_to_load(folder.path());
  };
  EXPECT_THAT(with("\"base\":20", "\"base\":19"), HasSubstr("checkpoint.json is corrupt"));
  EXPECT_THAT(with("\"version\":1", "\"version\":2"), HasSubstr("it has version 2"));
}

TEST(ShardedStateDict, HasACommonStepOnlyOnceThereIsOneAndNeedsCoveringPieces) {
  comm::run_on_threads(2, [](const Group& world) {
    RankModel model(world, {.tp = 2});
    EXPECT_EQ(model.optimizer.sharded_state_dict().progress.common_step, std::nullopt);
    model.step();
    const optim::ShardedStateDict own = model.optimizer.sharded_state_dict();
    EXPECT_EQ(own.progress.common_step, 1);
    RankModel other(world, {.dp = 2});
    EXPECT_THAT(refusal([&] { other.optimizer.load_sharded_state_dict(own); }),
                HasSubstr("no saved piece holds element 20 of 'matrix'"));
  });
}

}  // namespace
}  // namespace optbench::test
