// How a warp reads and writes an array. A lane has a group of four consecutive elements, and the
// warp's 32 groups make a row. Whatever the format, one instruction then moves one row, and so
// fills every 32-byte sector that it touches.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>
#include <type_traits>

#include "kernels/cuda/codec_bit.cuh"
#include "kernels/cuda/grid.cuh"

namespace optbench::kernels::cuda {

inline constexpr int kGroupLength = 4;
inline constexpr int kRowLength = kWarp * kGroupLength;

// The type that holds a group's codes.
template <class Code>
using GroupOf = std::conditional_t<sizeof(Code) == 4, uint4,
                                   std::conditional_t<sizeof(Code) == 2, uint2, uint32_t>>;

__device__ __forceinline__ bool is_aligned(const void* pointer, int bytes) {
  return (reinterpret_cast<uintptr_t>(pointer) & (bytes - 1)) == 0;
}

// Where a lane's group lies in a row, which may be cut short.
//
// A lane past the end is padding. It reads the last group again, and the slots past the end of that
// group read its last element. Copies raise no maximum, and unlike zeros they do not send the warp
// through the slow paths of the square root and the division.
struct Group {
  uint32_t first;
  uint32_t last;  // of all the elements, not only of this group's
  bool is_padding;
};

// The group at `offset` of `length` elements. `length` must not be 0.
__device__ __forceinline__ Group group_at(uint32_t offset, uint32_t length) {
  const uint32_t last = length - 1;
  return {lesser(offset, last / kGroupLength * kGroupLength), last, offset > last};
}

// The two ways to access a group.
struct WholeGroup {};
struct OneSlot {
  uint32_t slot;

  __device__ __forceinline__ uint32_t index_in(const Group& group) const {
    return lesser(group.first + slot, group.last);
  }
};

// Calls `action` once with WholeGroup if all groups are full and aligned, and otherwise with each
// slot in turn. Few tensors need the slots, so that loop is kept small, and not made fast.
template <class Action>
__device__ __forceinline__ void for_each_access(bool has_whole_groups, Action action) {
  if (has_whole_groups) return action(WholeGroup());
  OPTBENCH_KEEP_LOOP
  for (uint32_t slot = 0; slot < kGroupLength; ++slot) action(OneSlot{slot});
}

// A group's codes, held in registers as they lie in memory. Loading is separate from decoding, so
// that all of a lane's loads are in flight before the first is used.
//
// Only whole groups are moved by __ldca and __stwb. Those have the default cache policy, but they
// let tools/dev.d/machine_code.py and the tests' stand-in tell a kernel's traffic from its other
// accesses.
struct Packet {
  uint32_t word[kGroupLength];

  template <class Code>
  __device__ __forceinline__ uint32_t get(int i) const {
    constexpr int kPerWord = 4 / sizeof(Code);
    return static_cast<Code>(word[i / kPerWord] >> (i % kPerWord * 8 * sizeof(Code)));
  }

  // code_of(i) returns the code of the group's element i.
  template <class Code, class CodeOf>
  __device__ __forceinline__ void fill(CodeOf code_of) {
    constexpr int kPerWord = 4 / sizeof(Code);
    OPTBENCH_UNROLL
    for (int i = 0; i < kGroupLength; ++i) {
      const uint32_t earlier = i % kPerWord == 0 ? 0 : word[i / kPerWord];
      word[i / kPerWord] = earlier | (uint32_t{code_of(i)} << (i % kPerWord * 8 * sizeof(Code)));
    }
  }

  // These two take a slot, and the bytes of a code, that are known only at run time. They select
  // among the words, since an index would move the packet from registers to local memory.
  // `put` needs a slot that holds zero. `pick` leaves later codes in the bits above its own.
  __device__ __forceinline__ void put(uint32_t slot, uint32_t bytes, uint32_t code) {
    const uint32_t bit = slot * 8 * bytes;
    OPTBENCH_UNROLL
    for (uint32_t i = 0; i < kGroupLength; ++i)
      word[i] |= i < bytes && bit / 32 == i ? code << bit % 32 : 0;
  }

  __device__ __forceinline__ uint32_t pick(uint32_t slot, uint32_t bytes) const {
    const uint32_t bit = slot * 8 * bytes;
    uint32_t chosen = 0;
    OPTBENCH_UNROLL
    for (uint32_t i = 0; i < kGroupLength; ++i)
      chosen |= word[i] & (i < bytes && bit / 32 == i ? ~0U : 0);
    return chosen >> bit % 32;
  }

  template <class Code>
  __device__ __forceinline__ void load(const Code* first) {
    take(__ldca(reinterpret_cast<const GroupOf<Code>*>(first)));
  }

  template <class Code>
  __device__ __forceinline__ void store(Code* first) const {
    __stwb(reinterpret_cast<GroupOf<Code>*>(first), as_group<Code>());
  }

  __device__ __forceinline__ void take(uint32_t group) { word[0] = group; }

  __device__ __forceinline__ void take(uint2 group) {
    word[0] = group.x;
    word[1] = group.y;
  }

  __device__ __forceinline__ void take(uint4 group) {
    take(uint2{group.x, group.y});
    word[2] = group.z;
    word[3] = group.w;
  }

  template <class Code>
  __device__ __forceinline__ GroupOf<Code> as_group() const {
    if constexpr (sizeof(Code) == 4) {
      return {word[0], word[1], word[2], word[3]};
    } else if constexpr (sizeof(Code) == 2) {
      return {word[0], word[1]};
    } else {
      return word[0];
    }
  }
};

// Calls `action` with a zero of the type of the codec's codes, unless the codec is none.
template <class Action>
__device__ __forceinline__ void with_code_type(CodecBit codec, Action action) {
  if (codec.has_bytes<4>()) {
    action(uint32_t{});
  } else if (codec.has_bytes<1>()) {
    action(uint8_t{});
  } else if (codec.has_bytes<2>()) {
    action(uint16_t{});
  }
}

template <int kRows>
__device__ __forceinline__ void load_rows(WholeGroup /*access*/, CodecBit codec, const void* codes,
                                          const Group (&groups)[kRows], Packet (&packets)[kRows]) {
  with_code_type(codec, [&](auto zero) {
    OPTBENCH_UNROLL
    for (int row = 0; row < kRows; ++row)
      packets[row].load(static_cast<const decltype(zero)*>(codes) + groups[row].first);
  });
}

template <int kRows>
__device__ __forceinline__ void load_rows(OneSlot access, CodecBit codec, const void* codes,
                                          const Group (&groups)[kRows], Packet (&packets)[kRows]) {
  uint32_t loaded[kRows] = {};
  uint32_t bytes = 0;
  with_code_type(codec, [&](auto zero) {
    bytes = sizeof zero;
    OPTBENCH_UNROLL
    for (int row = 0; row < kRows; ++row)
      loaded[row] = static_cast<const decltype(zero)*>(codes)[access.index_in(groups[row])];
  });
  OPTBENCH_UNROLL
  for (int row = 0; row < kRows; ++row) packets[row].put(access.slot, bytes, loaded[row]);
}

template <class Code>
__device__ __forceinline__ void store_group(WholeGroup /*access*/, Code* codes, const Group& group,
                                            const Packet& packet) {
  if (!group.is_padding) packet.store(codes + group.first);
}

template <class Code>
__device__ __forceinline__ void store_group(OneSlot access, Code* codes, const Group& group,
                                            const Packet& packet) {
  const uint32_t index = group.first + access.slot;
  const auto code = static_cast<Code>(packet.pick(access.slot, sizeof(Code)));
  if (!group.is_padding && index <= group.last) codes[index] = code;
}

template <int kRows, class Access>
__device__ __forceinline__ void store_rows(Access access, CodecBit codec, void* codes,
                                           const Group (&groups)[kRows],
                                           const Packet (&packets)[kRows]) {
  with_code_type(codec, [&](auto zero) {
    OPTBENCH_UNROLL
    for (int row = 0; row < kRows; ++row)
      store_group(access, static_cast<decltype(zero)*>(codes), groups[row], packets[row]);
  });
}

}  // namespace optbench::kernels::cuda
