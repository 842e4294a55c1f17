// What bench computes, from samples and formats that are made up.
#include <dlfcn.h>
#include <gmock/gmock.h>
#include <unistd.h>

#include <cstring>

#include "lib/bench/memory_gauge.h"
#include "lib/bench/rounds.h"
#include "lib/bench/stream_walk.h"
#include "lib/bench/throttling.h"
#include "lib/core/host/host.h"
#include "tests/support/temp_folder.h"

namespace optbench::test {
namespace {

using bench::Access;
using testing::ElementsAre;
using testing::HasSubstr;

bench::Timing timing_of(int64_t first_round, const std::vector<double>& seconds, int64_t elements) {
  bench::Timing timing;
  timing.first_round = first_round;
  timing.elements = elements;
  timing.memory.peak = 1;
  for (const double value : seconds) timing.samples.push_back({{value}, value / 2});
  return timing;
}

TEST(Spread, InterpolatesItsQuartiles) {
  const bench::Spread spread = bench::spread_of({40, 10, 30, 20});
  EXPECT_EQ(std::tuple(spread.lower, spread.median, spread.upper), std::tuple(17.5, 25, 32.5));
  EXPECT_DOUBLE_EQ(spread.relative(), 0.3);
}

TEST(Timing, RatiosArePairedByRoundSoThatDriftCancels) {
  const bench::Timing early = timing_of(0, {9, 9, 2, 20, 200}, 100);
  const bench::Timing late = timing_of(2, {1, 10, 100, 7}, 300);
  const bench::Spread ratio = late.speed_relative_to(early).value();
  EXPECT_EQ(std::tuple(ratio.lower, ratio.median, ratio.upper), std::tuple(6, 6, 6));
  EXPECT_EQ(late.roofline_fraction().value().upper, 0.5);
  EXPECT_FALSE(timing_of(5, {1}, 1).speed_relative_to(early));
}

TEST(Timing, WarnsOfNoiseThrottlingAndAnImpossibleSpeed) {
  EXPECT_THAT(timing_of(0, {100, 104, 96, 100, 300}, 1).warnings(), ElementsAre());
  bench::Timing noisy = timing_of(0, {100, 106, 94, 90, 110}, 1);
  noisy.samples[1].throttled = true;
  EXPECT_THAT(noisy.warnings(), ElementsAre(HasSubstr("noisy"), "throttled in 1 of 5 samples"));
  bench::Timing too_fast = timing_of(0, {100}, 1);
  too_fast.samples[0].roofline_seconds = 120;
  EXPECT_THAT(too_fast.warnings(), ElementsAre(HasSubstr("above its roofline")));
}

TEST(Traffic, CountsEachPassThatTheFormatsNeed) {
  constexpr DType kF32 = DType::fp32;
  constexpr DType kB16 = DType::bf16;
  constexpr DType kF8 = DType::fp8;
  const auto bytes = [](const Precision& precision, bool has_norm = false) {
    bench::Traffic traffic;
    traffic.add_tensor(storage_of(precision, {}), 10, has_norm);
    return traffic.bytes() / 10;
  };
  EXPECT_EQ(bytes({kF32, kF32, {}}), 4 + 8 + 8 + 8);
  EXPECT_EQ(bytes({kF32, kF32, {}}, true), 4 + 4 + 8 + 8 + 8);
  EXPECT_EQ(bytes({kB16, kB16, {}}), 2 + 2 + 8 + 8 + 8);
  EXPECT_EQ(bytes({kB16, kB16, {MasterFormat::remainder, kB16, kB16}}), 2 + 4 + 4 + 4 + 4);
  EXPECT_EQ(bytes({kB16, kB16, {MasterFormat::fp32, kF8, kF8, 128}}), 2 + 2 + 8 + 2 + 2);
  EXPECT_EQ(bytes({kB16, kB16, {MasterFormat::fp32, kF8, kF8}}), (2 + 1 + 1) + 2 + 2 + 8 + 2 + 2);
  EXPECT_EQ(bytes({kB16, kB16, {MasterFormat::fp16, kF32, kF32}}),
            (2 + 2 + 4 + 4) + 2 + 2 + 4 + 16);
  EXPECT_EQ(bytes({kF8, kB16, {}, {.scaling = Fp8Scaling::tensorwise}}), 2 + 24 + 4 + (4 + 1));
}

TEST(StreamWalk, WritesEveryByteOfItsRangeAndNoOther) {
  constexpr int64_t kWalked = 3 * bench::kWalkUnit;
  const bench::Pass pass{
      {2, Access::read}, {1, Access::update}, {4, Access::update}, {2, Access::write}};
  std::vector<Memory> memories;
  std::vector<std::byte*> arrays;
  for (const bench::Stream& stream : pass) {
    arrays.push_back(memories.emplace_back(allocate_host(kWalked * stream.bytes)).get());
    std::memset(arrays.back(), stream.access == Access::read ? 0 : 0x55, kWalked * stream.bytes);
  }
  bench::walk_streams(pass, arrays, bench::kWalkUnit, 2 * bench::kWalkUnit);
  for (size_t index = 1; index < pass.size(); ++index) {
    for (int64_t at = 0; at < kWalked * pass[index].bytes; ++at) {
      const bool is_inside = at / pass[index].bytes / bench::kWalkUnit == 1;
      ASSERT_EQ(arrays[index][at] != std::byte{0x55}, is_inside) << index << " " << at;
    }
  }
}

TEST(Rounds, TakeTurnsInBothDirections) {
  std::string order;
  double next = 0;
  const auto contender = [&](char name) -> bench::Contender {
    return [&, name] {
      order += name;
      subject::StepTimes times{++next};
      times.add("norm", 0.5);
      return times;
    };
  };
  const std::vector contenders{contender('a'), contender('b')};
  const std::vector<subject::StepTimes> turns = bench::run_round(contenders, 0);
  EXPECT_EQ(std::tuple(turns[0].seconds, turns[1].seconds), std::tuple(1, 2));
  EXPECT_DOUBLE_EQ(turns[0].phases[3], 0.5);
  EXPECT_EQ(bench::run_round(contenders, 1)[1].seconds, 3);
  EXPECT_EQ(order, "abba");
  const auto fails = []() -> subject::StepTimes { throw std::range_error("step"); };
  EXPECT_THROW(bench::run_round({fails}, 0), std::range_error);
}

TEST(MemoryGauge, SeesMemoryThatIsFreedAgain) {
  constexpr size_t kBytes = size_t{64} << 20;
  const bench::MemoryGauge gauge(nullptr);
  const uint64_t peak =
      gauge.peak_during([] { std::memset(allocate_host(kBytes).get(), 1, kBytes); });
  // The system is asked, not the gauge: a gauge that is dead must not excuse itself.
  if (access("/proc/self/clear_refs", W_OK) != 0) {
    EXPECT_EQ(peak, 0) << "with no high-water mark to reset, the peak is not known";
    return;
  }
  EXPECT_GT(peak, kBytes * 9 / 10);
  EXPECT_LT(gauge.peak_during([] {}), kBytes / 2);
}

TEST(Throttling, OfACpuIsItsCgroupsCount) {
  const TempFolder root;
  root.write("proc/self/cgroup", "0::/job\n");
  root.write("sys/fs/cgroup/job/cpu.stat", "nr_periods 9\nnr_throttled 3\n");
  const auto is_throttled = bench::watch_throttling({"cpu", "", ""}, root.path());
  EXPECT_FALSE(is_throttled());
  root.write("sys/fs/cgroup/job/cpu.stat", "nr_periods 12\nnr_throttled 4\n");
  EXPECT_TRUE(is_throttled());
  EXPECT_FALSE(is_throttled());
}

TEST(Throttling, OfAGpuIsPowerOrHeatButNotIdleness) {
  void* const nvml = dlopen(OPTBENCH_STAND_IN_NVML, RTLD_NOW);
  ASSERT_NE(nvml, nullptr);
  auto& reasons = *static_cast<unsigned long long*>(dlsym(nvml, "stand_in_reasons"));
  EXPECT_FALSE(bench::watch_throttling({"cuda", "", "", std::string(32, '0')}));
  const auto is_throttled =
      bench::watch_throttling({"cuda", "", "", "00112233445566778899aabbccddeeff"});
  for (const auto& [bits, counts] :
       {std::pair{0x1, false}, {0x2, false}, {0x4, true}, {0x41, true}}) {
    reasons = bits;
    EXPECT_EQ(is_throttled(), counts) << bits;
  }
}

TEST(Host, AddsUpTheLastLevelOfCacheOnceForEachSharer) {
  const TempFolder root;
  for (const int cpu : {0, 1, 2}) {
    const std::string caches = "sys/devices/system/cpu/cpu" + std::to_string(cpu) + "/cache/index";
    for (const char* level : {"2", "3"}) {
      root.write(caches + level + "/level", level);
      root.write(caches + level + "/size", *level == '2' ? "512K\n" : "1000K\n");
      root.write(caches + level + "/shared_cpu_list", cpu < 2 ? "0-1\n" : "2\n");
    }
  }
  EXPECT_EQ(cache_bytes(root.path()), 2000 * 1024);
  EXPECT_EQ(cache_bytes(root.path() / "nothing"), 0);
}

}  // namespace
}  // namespace optbench::test
