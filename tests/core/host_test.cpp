#include "lib/core/host/host.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <stdexcept>

#include "lib/core/host/thread_pool.h"
#include "tests/support/temp_folder.h"

namespace optbench::test {
namespace {

TEST(Host, TheTightestAncestorCgroupSetsTheLimits) {
  const TempFolder root;
  root.write("proc/meminfo", "MemTotal: 9000 kB\nMemAvailable:    8000 kB\n");
  EXPECT_EQ(available_memory(root.path()), 8000 * 1024);
  root.write("proc/self/cgroup", "0::/job/task\n");
  root.write("sys/fs/cgroup/job/task/memory.max", "max\n");
  root.write("sys/fs/cgroup/job/memory.max", "5000\n");
  root.write("sys/fs/cgroup/job/memory.stat", "file 3000\nanon 1000\n");
  root.write("sys/fs/cgroup/job/cpu.max", "50000 100000\n");
  EXPECT_EQ(available_memory(root.path()), 4000);
  EXPECT_EQ(usable_cores(root.path()), 1);
}

TEST(Host, ReadsVersion1Cgroups) {
  const TempFolder root;
  root.write("proc/self/cgroup", "4:memory:/slurm\n3:cpu,cpuacct:/slurm\n");
  root.write("sys/fs/cgroup/memory/slurm/memory.limit_in_bytes", "7000\n");
  root.write("sys/fs/cgroup/cpu/slurm/cpu.cfs_quota_us", "100000\n");
  root.write("sys/fs/cgroup/cpu/slurm/cpu.cfs_period_us", "100000\n");
  EXPECT_EQ(available_memory(root.path()), 7000);
  EXPECT_EQ(usable_cores(root.path()), 1);
}

TEST(ThreadPool, RunsEachTaskOnceInEveryRound) {
  ThreadPool pool(5);
  std::vector<int> runs(37);
  for (int round = 0; round < 2000; ++round)
    pool.for_each(runs.size(), [&](size_t index, size_t) { ++runs[index]; });
  EXPECT_EQ(std::count(runs.begin(), runs.end(), 2000), 37);
}

TEST(ThreadPool, PassesOnAnExceptionAndStaysUsable) {
  ThreadPool pool(3);
  const auto task = [](size_t index, size_t) {
    if (index == 50) throw std::range_error("task");
  };
  EXPECT_THROW(pool.for_each(100, task), std::range_error);
  EXPECT_NO_THROW(pool.for_each(50, task));
}

}  // namespace
}  // namespace optbench::test
