#include "lib/bench/stream_walk.h"

#include <algorithm>

// foreach_target.h must precede the per-target headers.
// clang-format off
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "lib/bench/stream_walk.cpp"
#include <hwy/foreach_target.h>
#include <hwy/cache_control.h>
#include <hwy/highway.h>
// clang-format on

HWY_BEFORE_NAMESPACE();
namespace optbench::bench::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

// The gradient, the parameter, its master and one rule's moments.
constexpr size_t kMostStreams = 3 + OPTBENCH_MOST_MOMENTS;

// It gives a sum of what it read, so that no load can be left out.
inline uint32_t walk(const Pass& pass, std::span<std::byte* const> arrays, int64_t begin,
                     int64_t end) {
  constexpr int64_t kLine = 64;
  const hn::CappedTag<uint32_t, kLine / sizeof(uint32_t)> tag;
  Stream streams[kMostStreams] = {};
  std::byte* starts[kMostStreams] = {};
  std::copy(pass.begin(), pass.end(), streams);
  std::copy(arrays.begin(), arrays.end(), starts);
  const size_t count = pass.size();
  auto sum = hn::Zero(tag);
  for (int64_t at = begin; at < end; at += kLine / sizeof(float)) {
    // The first prefetcher follows instructions, so each stream needs its own.
#pragma GCC unroll 8
    for (size_t index = 0; index < kMostStreams; ++index) {
      if (index >= count) break;
      const int64_t offset = at * streams[index].bytes;
      if (offset % kLine != 0) continue;
      auto* line = reinterpret_cast<uint32_t*>(starts[index] + offset);
      for (size_t lane = 0; lane < kLine / sizeof(uint32_t); lane += hn::Lanes(tag)) {
        if (streams[index].access == Access::read) {
          sum = hn::Add(sum, hn::Load(tag, line + lane));
        } else if (streams[index].access == Access::update) {
          hn::Store(hn::Not(hn::Load(tag, line + lane)), tag, line + lane);
        } else {
          hn::Stream(sum, tag, line + lane);
        }
      }
    }
  }
  hwy::FlushStream();
  return hn::GetLane(hn::SumOfLanes(tag, sum));
}

}  // namespace optbench::bench::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace optbench::bench {

HWY_EXPORT(walk);

void walk_streams(const Pass& pass, std::span<std::byte* const> arrays, int64_t begin,
                  int64_t end) {
  [[maybe_unused]] const volatile uint32_t sum =
      HWY_DYNAMIC_DISPATCH(walk)(pass, arrays, begin, end);
}

}  // namespace optbench::bench
#endif
