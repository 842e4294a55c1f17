// Stores two vectors of 32-bit lanes as consecutive codes of 8 or 16 bits. Highway includes this
// once per target.
#if defined(OPTBENCH_KERNELS_CPU_PACKING_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef OPTBENCH_KERNELS_CPU_PACKING_INL_H
#undef OPTBENCH_KERNELS_CPU_PACKING_INL_H
#else
#define OPTBENCH_KERNELS_CPU_PACKING_INL_H
#endif

#include <hwy/highway.h>

#include <array>

#include "kernels/cpu/codecs-inl.h"

HWY_BEFORE_NAMESPACE();
namespace optbench::kernels::cpu::HWY_NAMESPACE {

#if HWY_TARGET == HWY_SCALAR

template <class Code>
HWY_INLINE void store_codes(Words low, Words high, void* codes, int64_t at) {
  static_cast<Code*>(codes)[at] = static_cast<Code>(hn::GetLane(low));
  static_cast<Code*>(codes)[at + 1] = static_cast<Code>(hn::GetLane(high));
}

HWY_INLINE void store_upper_halves(Words low, Words high, void* codes, int64_t at, bool = false) {
  store_codes<uint16_t>(hn::ShiftRight<16>(low), hn::ShiftRight<16>(high), codes, at);
}

HWY_INLINE void store_top_bytes(Words low, Words high, void* codes, int64_t at) {
  store_codes<uint8_t>(hn::ShiftRight<24>(low), hn::ShiftRight<24>(high), codes, at);
}

// With one lane, alternate order is the order of the elements.
HWY_INLINE void store_alternate_halves(Words even, Words odd, void* codes, int64_t at) {
  store_upper_halves(even, odd, codes, at);
}

#else

using ShortTag = hn::Repartition<uint16_t, FloatTag>;
using SignedShortTag = hn::RebindToSigned<ShortTag>;
using Shorts = hn::Vec<ShortTag>;

HWY_INLINE Shorts shorts(uint16_t value) { return hn::Set(ShortTag(), value); }
HWY_INLINE Shorts as_shorts(Words bits) { return hn::BitCast(ShortTag(), bits); }

// These two interleave their operands' halves, which takes no shuffle: first[0], second[0],
// first[1] and so on.
HWY_INLINE Shorts lower_halves(Words first, Words second) {
  return hn::OddEven(as_shorts(hn::ShiftLeft<16>(second)), as_shorts(first));
}

HWY_INLINE Shorts upper_halves(Words first, Words second) {
  return hn::OddEven(as_shorts(second), as_shorts(hn::ShiftRight<16>(first)));
}

// Stores byte kByte of each of the interleaved halves: those of `first`, then those of `second`.
template <int kByte>
HWY_INLINE void store_interleaved_bytes(Shorts halves, void* codes, int64_t at) {
  // Each 128-bit block gathers its bytes of `first` in its word 0, and of `second` in its word 1.
  alignas(16) static constexpr uint8_t kBytes[16] = {kByte,     kByte + 4, kByte + 8,  kByte + 12,
                                                     kByte + 2, kByte + 6, kByte + 10, kByte + 14};
  constexpr int kBlocks = static_cast<int>(hn::MaxLanes(WordTag())) / 4;
  alignas(64) static constexpr auto kWords = [] {
    std::array<int32_t, kMaxLanes> order{};
    for (int word = 0; word < 2 * kBlocks; ++word)
      order[word] = word % kBlocks * 4 + word / kBlocks;
    return order;
  }();
  Words gathered = hn::BitCast(WordTag(), hn::TableLookupBytes(hn::BitCast(ByteTag(), halves),
                                                               hn::LoadDup128(ByteTag(), kBytes)));
  if constexpr (kBlocks > 1)
    gathered = hn::TableLookupLanes(gathered, hn::SetTableIndices(WordTag(), kWords.data()));
  const hn::Half<ByteTag> tag;
  hn::StoreU(hn::LowerHalf(tag, hn::BitCast(ByteTag(), gathered)), tag,
             static_cast<uint8_t*>(codes) + at);
}

// Stores the bottom bits of each lane.
template <class Code>
HWY_INLINE void store_codes(Words low, Words high, void* codes, int64_t at) {
  if constexpr (sizeof(Code) == 1) {
    store_interleaved_bytes<0>(lower_halves(low, high), codes, at);
  } else {
    hn::StoreU(hn::ConcatEven(ShortTag(), as_shorts(high), as_shorts(low)), ShortTag(),
               static_cast<uint16_t*>(codes) + at);
  }
}

HWY_INLINE void store_top_bytes(Words low, Words high, void* codes, int64_t at) {
  store_interleaved_bytes<1>(upper_halves(low, high), codes, at);
}

HWY_INLINE void store_upper_halves(Words low, Words high, void* codes, int64_t at,
                                   bool streams = false) {
#if HWY_TARGET == HWY_AVX2
  // ConcatOdd would cross the 128-bit blocks more than once, which is slow on AMD's processors.
  const Shorts both{_mm256_permute4x64_epi64(
      _mm256_packus_epi32(hn::ShiftRight<16>(low).raw, hn::ShiftRight<16>(high).raw), 0xD8)};
#else
  const Shorts both = hn::ConcatOdd(ShortTag(), as_shorts(high), as_shorts(low));
#endif
  uint16_t* first = static_cast<uint16_t*>(codes) + at;
  if (streams) {
    hn::Stream(hn::BitCast(WordTag(), both), WordTag(), reinterpret_cast<uint32_t*>(first));
  } else {
    hn::StoreU(both, ShortTag(), first);
  }
}

HWY_INLINE void store_alternate_halves(Words even, Words odd, void* codes, int64_t at) {
  hn::StoreU(upper_halves(even, odd), ShortTag(), static_cast<uint16_t*>(codes) + at);
}

#endif

}  // namespace optbench::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
