// kernels/codebook.h, a vector at a time. Highway includes this once per target.
#if defined(OPTBENCH_KERNELS_CPU_CODEBOOK_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef OPTBENCH_KERNELS_CPU_CODEBOOK_INL_H
#undef OPTBENCH_KERNELS_CPU_CODEBOOK_INL_H
#else
#define OPTBENCH_KERNELS_CPU_CODEBOOK_INL_H
#endif

#include <hwy/highway.h>

#include "kernels/codebook.h"
#include "kernels/cpu/pairs-inl.h"

HWY_BEFORE_NAMESPACE();
namespace optbench::kernels::cpu::HWY_NAMESPACE {

HWY_INLINE Words nearest_codes(const CodeTable& table, Floats shares) {
  const Words negative =
      hn::BitCast(WordTag(), hn::BroadcastSignBit(hn::BitCast(IntTag(), shares)));
  const Words whole = magnitude_bits(shares);
  const Words number = hn::IfThenZeroElse(below(words(kInfinityBits), whole), whole);
  const Words magnitude = hn::Min(hn::Max(number, words(kLeastBucketBits)), words(kLastBucketBits));
  const Words index = hn::Add(hn::ShiftRight<16>(hn::Sub(magnitude, words(kLeastBucketBits))),
                              hn::And(negative, words(kBucketsPerSign)));
  const Words entry = hn::GatherIndex(WordTag(), table.bucket, hn::BitCast(IntTag(), index));
  return hn::ShiftRight<16>(hn::Add(entry, hn::Xor(magnitude, negative)));
}

// Both directions take a whole number of Pairs, and one scale for every `span` elements.
inline HWY_NOINLINE void widen_codebook(const CodeTable& table, const void* codes, int64_t count,
                                        const float* scales, int64_t span, float* values) {
  // Plain loads, since a gather takes longer on AMD's processors, and most targets have none.
  const auto* bytes = static_cast<const uint8_t*>(codes);
  for (int64_t at = 0; at < count; at += 2) {
    const float first = table.value[bytes[at]];
    const float second = table.value[bytes[at + 1]];
    values[at] = first;
    values[at + 1] = second;
  }
  for (int64_t at = 0; at < count;) {
    const Floats scale = floats(*scales++);
    for (const int64_t end = at + span; at < end; at += lanes())
      hn::StoreU(hn::Add(hn::Mul(hn::LoadU(FloatTag(), values + at), scale), floats(0)), FloatTag(),
                 values + at);
  }
}

inline HWY_NOINLINE void narrow_codebook(const CodeTable& table, const float* values, int64_t count,
                                         const float* scales, int64_t span, void* codes) {
  for (int64_t at = 0; at < count;) {
    const Floats scale = floats(*scales++);
    for (const int64_t end = at + span; at < end; at += pair_lanes()) {
      const Pair x = load(Codec::fp32, values, at);
      store_codes<uint8_t>(nearest_codes(table, hn::Div(x.low, scale)),
                           nearest_codes(table, hn::Div(x.high, scale)), codes, at);
    }
  }
}

}  // namespace optbench::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
