// A thread's run of consecutive codes, held in registers as it lies in memory.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>

#include "kernels/codecs.h"

namespace optbench::kernels::cuda {

// Elements [first, first + count) of a tensor. `wide` allows 16-byte accesses: the run is full, and
// all of the tensor's arrays are aligned.
struct Run {
  int64_t first;
  int count;
  bool wide;
};

template <int kWidth>
__device__ __forceinline__ Run run_at(int64_t first, int64_t length, bool aligned) {
  const auto count = static_cast<int>(greater<int64_t>(0, lesser<int64_t>(kWidth, length - first)));
  return {first, count, aligned && count == kWidth};
}

__device__ __forceinline__ bool is_aligned(const void* pointer) {
  return reinterpret_cast<uintptr_t>(pointer) % sizeof(uint4) == 0;
}

// Loading is separate from decoding, so that all of a thread's loads are in flight before the first
// is used. Codes past the end of the run read as zero.
template <int kWidth>
struct Packet {
  uint32_t word[kWidth];

  template <class Code>
  __device__ __forceinline__ uint32_t get(int i) const {
    constexpr int kPerWord = 4 / sizeof(Code);
    return static_cast<Code>(word[i / kPerWord] >> (i % kPerWord * 8 * sizeof(Code)));
  }

  // Codes must be appended in the order i = 0, 1, 2...
  template <class Code>
  __device__ __forceinline__ void append(int i, uint32_t code) {
    constexpr int kPerWord = 4 / sizeof(Code);
    const uint32_t earlier = i % kPerWord == 0 ? 0 : word[i / kPerWord];
    word[i / kPerWord] = earlier | (code << (i % kPerWord * 8 * sizeof(Code)));
  }

  template <class Code>
  __device__ __forceinline__ void load(const void* codes, const Run& run) {
    constexpr int kQuads = kWidth * sizeof(Code) / sizeof(uint4);
    if (run.wide && kQuads > 0) {
      const auto* quads =
          reinterpret_cast<const uint4*>(static_cast<const Code*>(codes) + run.first);
      OPTBENCH_UNROLL
      for (int q = 0; q < kQuads; ++q) {
        const uint4 quad = __ldca(quads + q);
        word[4 * q] = quad.x;
        word[4 * q + 1] = quad.y;
        word[4 * q + 2] = quad.z;
        word[4 * q + 3] = quad.w;
      }
    } else {
      OPTBENCH_UNROLL
      for (int i = 0; i < kWidth; ++i) {
        append<Code>(i,
                     i < run.count ? __ldca(static_cast<const Code*>(codes) + run.first + i) : 0);
      }
    }
  }

  template <class Code>
  __device__ __forceinline__ void store(void* codes, const Run& run) const {
    constexpr int kQuads = kWidth * sizeof(Code) / sizeof(uint4);
    if (run.wide && kQuads > 0) {
      auto* quads = reinterpret_cast<uint4*>(static_cast<Code*>(codes) + run.first);
      OPTBENCH_UNROLL
      for (int q = 0; q < kQuads; ++q) {
        __stwb(quads + q, uint4{word[4 * q], word[4 * q + 1], word[4 * q + 2], word[4 * q + 3]});
      }
    } else {
      OPTBENCH_UNROLL
      for (int i = 0; i < kWidth; ++i) {
        if (i < run.count) {
          __stwb(static_cast<Code*>(codes) + run.first + i, static_cast<Code>(get<Code>(i)));
        }
      }
    }
  }
};

template <Codec kCodec, class CodeType>
struct CodecTag {
  static constexpr Codec kValue = kCodec;
  using Code = CodeType;
};

// Turns a codec into a type, so that the switch is taken once for a packet, not once for a value.
template <class Action>
__device__ __forceinline__ void with_codec(Codec codec, Action action) {
  if (codec == Codec::fp32) {
    action(CodecTag<Codec::fp32, uint32_t>());
  } else if (codec == Codec::bf16) {
    action(CodecTag<Codec::bf16, uint16_t>());
  } else if (codec == Codec::scaled_fp8) {
    action(CodecTag<Codec::scaled_fp8, uint8_t>());
  } else if (codec != Codec::none) {
    action(CodecTag<Codec::fp16, uint16_t>());
  }
}

template <int kWidth>
__device__ __forceinline__ void load_packet(Codec codec, const void* codes, const Run& run,
                                            Packet<kWidth>& packet) {
  if (code_bytes(codec) == 4) {
    packet.template load<uint32_t>(codes, run);
  } else if (code_bytes(codec) == 2) {
    packet.template load<uint16_t>(codes, run);
  } else {
    packet.template load<uint8_t>(codes, run);
  }
}

template <int kWidth>
__device__ __forceinline__ void decode_packet(Codec codec, const Packet<kWidth>& packet,
                                              float scale, float (&values)[kWidth]) {
  with_codec(codec, [&](auto tag) {
    using Tag = decltype(tag);
    OPTBENCH_UNROLL
    for (int i = 0; i < kWidth; ++i) {
      values[i] = decode(Tag::kValue, packet.template get<typename Tag::Code>(i));
    }
  });
  if (is_scaled(codec)) {
    OPTBENCH_UNROLL
    for (int i = 0; i < kWidth; ++i) values[i] *= scale;
  }
}

// code_of(i) returns the code of the packet's element i.
template <int kWidth, class Code, class CodeOf>
__device__ __forceinline__ void store_packet_of(void* codes, const Run& run, CodeOf code_of) {
  Packet<kWidth> packet{};
  OPTBENCH_UNROLL
  for (int i = 0; i < kWidth; ++i) packet.template append<Code>(i, code_of(i));
  packet.template store<Code>(codes, run);
}

// encode(codec, i) returns the code of the packet's element i.
template <int kWidth, class Encode>
__device__ __forceinline__ void store_packet(Codec codec, void* codes, const Run& run,
                                             Encode encode) {
  with_codec(codec, [&](auto tag) {
    using Tag = decltype(tag);
    store_packet_of<kWidth, typename Tag::Code>(codes, run,
                                                [&](int i) { return encode(Tag::kValue, i); });
  });
}

}  // namespace optbench::kernels::cuda
