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

// The 32-bit entries of `table` at one vector's worth of indices.
template <class Entry, class Index>
HWY_INLINE Words look_up(const Entry* table, const Index* indices) {
  const hn::Rebind<Entry, FloatTag> tag;
#if HWY_TARGET == HWY_AVX2
  // Eight loads and seven blends take half as long as a gather does on AMD's processors.
  const auto two = [&](int first) OPTBENCH_LAMBDA {
    return hn::BitCast(
        hn::Repartition<uint64_t, FloatTag>(),
        hn::OddEven(hn::Set(tag, table[indices[first + 1]]), hn::Set(tag, table[indices[first]])));
  };
  return hn::ConcatUpperLower(WordTag(), hn::BitCast(WordTag(), hn::OddEven(two(6), two(4))),
                              hn::BitCast(WordTag(), hn::OddEven(two(2), two(0))));
#else
  return hn::BitCast(
      WordTag(), hn::GatherIndex(tag, table, hn::BitCast(IntTag(), load_codes<Index>(indices, 0))));
#endif
}

HWY_INLINE Floats values_of_codes(const CodeTable& table, const void* codes, int64_t at,
                                  Floats scale) {
  const Floats value = as_floats(look_up(table.value, static_cast<const uint8_t*>(codes) + at));
  return hn::Add(hn::Mul(value, scale), floats(0));
}

// Both directions take a whole number of Pairs, and one scale for every `span` elements.
inline HWY_NOINLINE void widen_codebook(const CodeTable& table, const void* codes, int64_t count,
                                        const float* scales, int64_t span, float* values) {
  for (int64_t at = 0; at < count;) {
    const Floats scale = floats(*scales++);
    for (const int64_t end = at + span; at < end; at += lanes())
      hn::StoreU(values_of_codes(table, codes, at, scale), FloatTag(), values + at);
  }
}

inline HWY_NOINLINE void narrow_codebook(const CodeTable& table, const float* values, int64_t count,
                                         const float* scales, int64_t span, void* codes) {
  HWY_ALIGN uint32_t buckets[kTileLength];
  HWY_ALIGN uint32_t ranks[kTileLength];
  const auto place = [&](int64_t at, Floats scale) OPTBENCH_LAMBDA {
    const Floats share = hn::Div(hn::LoadU(FloatTag(), values + at), scale);
    const Words negative =
        hn::BitCast(WordTag(), hn::BroadcastSignBit(hn::BitCast(IntTag(), share)));
    const Words number = magnitude_bits(hn::IfThenZeroElse(hn::IsNaN(share), share));
    const Words magnitude =
        hn::Min(hn::Max(number, words(kLeastBucketBits)), words(kLastBucketBits));
    hn::Store(hn::Add(hn::ShiftRight<16>(hn::Sub(magnitude, words(kLeastBucketBits))),
                      hn::And(negative, words(kBucketsPerSign))),
              WordTag(), buckets + at);
    hn::Store(hn::Xor(magnitude, negative), WordTag(), ranks + at);
  };
  const auto code = [&](int64_t at) OPTBENCH_LAMBDA {
    return hn::ShiftLeft<8>(
        hn::Add(look_up(table.bucket, buckets + at), hn::Load(WordTag(), ranks + at)));
  };
  // The lookups keep the load units busy, and the divisions the divider, so both share a loop. The
  // lookups run behind, where their indices are ready.
  const int64_t lag = lesser(4 * pair_lanes(), count);
  for (int64_t at = 0; at < count;) {
    const Floats scale = floats(*scales++);
    for (const int64_t end = at + span; at < end; at += pair_lanes()) {
      place(at, scale);
      place(at + lanes(), scale);
      if (at >= lag) store_top_bytes(code(at - lag), code(at - lag + lanes()), codes, at - lag);
    }
  }
  for (int64_t at = count - lag; at < count; at += pair_lanes())
    store_top_bytes(code(at), code(at + lanes()), codes, at);
}

}  // namespace optbench::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
