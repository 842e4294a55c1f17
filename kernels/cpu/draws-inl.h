// kernels/random.h, a Pair of elements at a time. Highway includes this once per target.
#if defined(OPTBENCH_KERNELS_CPU_DRAWS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef OPTBENCH_KERNELS_CPU_DRAWS_INL_H
#undef OPTBENCH_KERNELS_CPU_DRAWS_INL_H
#else
#define OPTBENCH_KERNELS_CPU_DRAWS_INL_H
#endif

#include <hwy/highway.h>

#include "kernels/cpu/pairs-inl.h"
#include "kernels/index_map.h"
#include "kernels/random.h"

HWY_BEFORE_NAMESPACE();
namespace optbench::kernels::cpu::HWY_NAMESPACE {

// How many elements, from the even `index` on, one Counter serves.
HWY_INLINE int64_t reach_of_counter(int64_t index) {
  constexpr int64_t kPeriod = int64_t{1} << 33;
  return kPeriod - (index & (kPeriod - 1));
}

// The draws of successive Pairs, from an even index on and within reach_of_counter.
class Draws {
 public:
  HWY_INLINE explicit Draws(uint64_t key = 0, int64_t index = 0)
      : low_(hn::Add(words(counter_at(key, index / 2).low), hn::Iota(WordTag(), 0))),
        high_(words(counter_at(key, index / 2).high)) {}

  // A lane has an even element's draw in its lower half, and the next element's in its upper half.
  HWY_INLINE Words next() {
    Words x = hn::Mul(hn::Xor(low_, hn::ShiftRight<16>(low_)), words(kMixFirst));
    x = hn::Mul(hn::Xor(hn::Xor(x, high_), hn::ShiftRight<15>(x)), words(kMixSecond));
    low_ = hn::Add(low_, words(static_cast<uint32_t>(lanes())));
    return hn::Xor(x, hn::ShiftRight<16>(x));
  }

  HWY_INLINE void store_next(uint16_t* drawn) {
#if HWY_TARGET == HWY_SCALAR
    const Words both = next();
    store_codes<uint16_t>(both, hn::ShiftRight<16>(both), drawn, 0);
#else
    hn::StoreU(as_shorts(next()), ShortTag(), drawn);
#endif
  }

 private:
  Words low_;
  Words high_;
};

// Gives drawn[i] the draw of element first + i of an array. It writes up to a Pair beyond `count`.
inline HWY_NOINLINE void draw_for_elements(uint64_t key, const IndexMap& logical, int64_t first,
                                           int64_t count, uint16_t* drawn) {
  for (int64_t at = 0; at < count;) {
    const LogicalIndex place = locate(logical, first + at);
    if (place.index % 2 == 1) {
      drawn[at++] = static_cast<uint16_t>(draw(key, place.index));
      continue;
    }
    const int64_t end =
        at + lesser(count - at, lesser(place.contiguous, reach_of_counter(place.index)));
    for (Draws draws(key, place.index); at < end; at += pair_lanes()) draws.store_next(drawn + at);
    at = end;
  }
}

}  // namespace optbench::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
