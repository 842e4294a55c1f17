// The sum of squares of a gradient, in double. Highway includes this once per target.
#if defined(OPTBENCH_KERNELS_CPU_SQUARES_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef OPTBENCH_KERNELS_CPU_SQUARES_INL_H
#undef OPTBENCH_KERNELS_CPU_SQUARES_INL_H
#else
#define OPTBENCH_KERNELS_CPU_SQUARES_INL_H
#endif

#include <hwy/highway.h>

#include "kernels/cpu/arrays-inl.h"

HWY_BEFORE_NAMESPACE();
namespace optbench::kernels::cpu::HWY_NAMESPACE {

#if HWY_TARGET != HWY_SCALAR && HWY_HAVE_FLOAT64

using HalfTag = hn::Half<FloatTag>;
using DoubleTag = hn::Rebind<double, HalfTag>;
using Doubles = hn::Vec<DoubleTag>;

// Adds the squares of one vector's elements, in any order. Loading each half vector separately
// saves a shuffle. An fp32 square is exact in double, so a fused multiply-add changes nothing.
template <Codec kCodec>
HWY_INLINE void add_squares(const void* codes, int64_t at, Doubles& first_sum,
                            Doubles& second_sum) {
  const HalfTag half;
  auto first = hn::Zero(half);
  auto second = first;
  if constexpr (kCodec == Codec::bf16) {
    const hn::RebindToUnsigned<HalfTag> tag;
    const auto both =
        hn::BitCast(tag, hn::LoadU(hn::Half<ShortTag>(), static_cast<const uint16_t*>(codes) + at));
    first = hn::BitCast(half, hn::ShiftLeft<16>(both));
    second = hn::BitCast(half, hn::And(both, hn::Set(tag, 0xFFFF0000)));
  } else {
    first = hn::LoadU(half, static_cast<const float*>(codes) + at);
    second = hn::LoadU(half, static_cast<const float*>(codes) + at + lanes() / 2);
  }
  const Doubles x = hn::PromoteTo(DoubleTag(), first);
  const Doubles y = hn::PromoteTo(DoubleTag(), second);
  first_sum = hn::MulAdd(x, x, first_sum);
  second_sum = hn::MulAdd(y, y, second_sum);
}

// Each 16-bit half of each lane of `counts` is a separate counter.
template <Codec kCodec>
HWY_INLINE Words count_zeros(const void* codes, int64_t at, Words counts) {
  if constexpr (kCodec == Codec::bf16) {
    const Shorts bits = hn::LoadU(ShortTag(), static_cast<const uint16_t*>(codes) + at);
    const Shorts minus_ones = hn::VecFromMask(ShortTag(), hn::Eq(hn::Add(bits, bits), shorts(0)));
    return hn::BitCast(WordTag(), hn::Sub(hn::BitCast(ShortTag(), counts), minus_ones));
  } else {
    const Pair x = load(kCodec, codes, at);
    const auto minus_ones = [](Floats value) OPTBENCH_LAMBDA {
      return as_words(hn::VecFromMask(FloatTag(), hn::Eq(value, floats(0))));
    };
    return hn::Sub(counts, hn::Add(minus_ones(x.low), minus_ones(x.high)));
  }
}

// Adds the squares and zeros of all whole Pairs to `sums`, and returns how many elements that was.
template <Codec kCodec>
int64_t add_pairs(const void* codes, int64_t count, GradientSums& sums) {
  // One stream of loads keeps too few reads in flight.
  constexpr int64_t kAhead = 3072 / code_bytes(kCodec);
  Doubles sum0 = hn::Zero(DoubleTag());
  Doubles sum1 = sum0;
  Doubles sum2 = sum0;
  Doubles sum3 = sum0;
  Words counts = words(0);
  int64_t at = 0;
  for (; at + pair_lanes() <= count; at += pair_lanes()) {
    prefetch(codes, code_bytes(kCodec), at + kAhead, pair_lanes());
    counts = count_zeros<kCodec>(codes, at, counts);
    add_squares<kCodec>(codes, at, sum0, sum1);
    add_squares<kCodec>(codes, at + lanes(), sum2, sum3);
  }
  sums.squares +=
      hn::GetLane(hn::SumOfLanes(DoubleTag(), hn::Add(hn::Add(sum0, sum1), hn::Add(sum2, sum3))));
  sums.zeros += hn::GetLane(hn::SumOfLanes(
      WordTag(), hn::Add(hn::And(counts, words(0xFFFF)), hn::ShiftRight<16>(counts))));
  return at;
}

#else

template <Codec kCodec>
int64_t add_pairs(const void* /*codes*/, int64_t /*count*/, GradientSums& /*sums*/) {
  return 0;
}

#endif

template <Codec kCodec>
void add_all_squares(const void* codes, int64_t count, GradientSums& sums) {
  for (int64_t at = add_pairs<kCodec>(codes, count, sums); at < count; ++at) {
    const double value = decode(kCodec, code_at(kCodec, codes, at));
    sums.squares += value * value;
    sums.zeros += value == 0 ? 1 : 0;
  }
}

inline GradientSums sum_squares(Codec codec, const void* codes, int64_t count) {
  GradientSums sums;
  if (codec == Codec::fp32) add_all_squares<Codec::fp32>(codes, count, sums);
  if (codec == Codec::bf16) add_all_squares<Codec::bf16>(codes, count, sums);
  for (int64_t at = 0; codec == Codec::fp16 && at < count; at += kTileLength) {
    HWY_ALIGN float values[kTileLength];
    const int64_t length = lesser(kTileLength, count - at);
    widen(codec, static_cast<const uint16_t*>(codes) + at, length, 1, values);
    add_all_squares<Codec::fp32>(values, length, sums);
  }
  return sums;
}

}  // namespace optbench::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
