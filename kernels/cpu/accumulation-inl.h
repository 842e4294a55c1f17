// The sum and the scaling of gradients, in one pass. Highway includes this once per target.
#if defined(OPTBENCH_KERNELS_CPU_ACCUMULATION_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef OPTBENCH_KERNELS_CPU_ACCUMULATION_INL_H
#undef OPTBENCH_KERNELS_CPU_ACCUMULATION_INL_H
#else
#define OPTBENCH_KERNELS_CPU_ACCUMULATION_INL_H
#endif

#include <hwy/highway.h>

#include "kernels/accumulation.h"
#include "kernels/cpu/arrays-inl.h"

HWY_BEFORE_NAMESPACE();
namespace optbench::kernels::cpu::HWY_NAMESPACE {

// The first `count` elements, which are a whole number of Pairs. The work is passed by value, so
// that the compiler knows that the stores leave its pointers alone.
template <Codec kCodec>
HWY_INLINE void accumulate_pairs(const Accumulation work, int64_t count) {
  // bf16 keeps its even and odd elements apart, which takes no shuffle.
  const auto load_pair = [](const void* codes, int64_t at) OPTBENCH_LAMBDA {
    return kCodec == Codec::bf16 ? load_alternate(codes, at) : load(kCodec, codes, at);
  };
  const Floats factor = floats(work.factor);
  for (int64_t at = 0; at < count; at += pair_lanes()) {
    Pair sum = load_pair(work.sums, at);
    if (work.addends != nullptr) sum = plus(sum, load_pair(work.addends, at));
    sum = times(sum, factor);
    if constexpr (kCodec == Codec::bf16) {
      store_alternate(tamed(sum), work.sums, at);
    } else {
      store_nearest(kCodec, sum, work.sums, at);
    }
  }
}

inline void accumulate(const Accumulation& work) {
  const int64_t whole = work.length & -pair_lanes();
  if (work.codec == Codec::fp32) accumulate_pairs<Codec::fp32>(work, whole);
  if (work.codec == Codec::bf16) accumulate_pairs<Codec::bf16>(work, whole);
  if (work.codec == Codec::fp16) accumulate_pairs<Codec::fp16>(work, whole);
  for (int64_t at = whole; at < work.length; ++at) {
    float sum = decode(work.codec, code_at(work.codec, work.sums, at));
    if (work.addends != nullptr) sum += decode(work.codec, code_at(work.codec, work.addends, at));
    sum *= work.factor;
    narrow(work.codec, &sum, 1, 1,
           static_cast<std::byte*>(work.sums) + at * code_bytes(work.codec));
  }
}

}  // namespace optbench::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
