#include "lib/bench/stream_walk.h"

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

// It gives a sum of what it read, so that no load can be left out.
inline uint32_t walk(const Pass& pass, std::span<std::byte* const> arrays, int64_t begin,
                     int64_t end) {
  const hn::CappedTag<uint32_t, kWalkUnit / sizeof(uint32_t)> tag;
  const size_t lanes = hn::Lanes(tag);
  auto sum = hn::Zero(tag);
  for (int64_t at = begin; at < end; at += kWalkUnit) {
    for (size_t index = 0; index < arrays.size(); ++index) {
      const Stream stream = pass[index];
      auto* word = reinterpret_cast<uint32_t*>(arrays[index] + at * stream.bytes);
      const uint32_t* const last = word + kWalkUnit / sizeof(uint32_t) * stream.bytes;
      if (stream.access == Access::read) {
        for (; word < last; word += lanes) sum = hn::Add(sum, hn::Load(tag, word));
      } else if (stream.access == Access::update) {
        for (; word < last; word += lanes) hn::Store(hn::Not(hn::Load(tag, word)), tag, word);
      } else {
        for (; word < last; word += lanes) hn::Stream(sum, tag, word);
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
