// A codec as one bit of a word. A kernel that learns its formats at run time asks about them many
// times for each tile, and in this form each question is one instruction.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>

#include "kernels/formats.h"

namespace optbench::kernels::cuda {

template <class Predicate>
constexpr uint32_t bits_of_codecs(Predicate is_wanted) {
  uint32_t bits = 0;
  for (int codec = 0; codec < 32; ++codec)
    bits |= is_wanted(static_cast<Codec>(codec)) ? 1U << codec : 0;
  return bits;
}

inline constexpr uint32_t kScaledBits = bits_of_codecs(is_scaled);
inline constexpr uint32_t kCodebookBits = bits_of_codecs(is_codebook);
inline constexpr uint32_t kSplitBits = bits_of_codecs(is_split);
template <int kBytes>
inline constexpr uint32_t kBitsOfWidth = bits_of_codecs([](Codec codec) {
  return code_bytes(codec) == kBytes;
});

class CodecBit {
 public:
  // NOLINTNEXTLINE(google-explicit-constructor): it stands wherever a codec does
  __device__ __forceinline__ CodecBit(Codec codec = Codec::none)
      : bit_(1U << static_cast<int>(codec)) {}

  __device__ __forceinline__ bool is(Codec codec) const { return is_in(CodecBit(codec).bit_); }
  __device__ __forceinline__ bool is_scaled() const { return is_in(kScaledBits); }
  __device__ __forceinline__ bool is_codebook() const { return is_in(kCodebookBits); }
  __device__ __forceinline__ bool is_split() const { return is_in(kSplitBits); }

  template <int kBytes>
  __device__ __forceinline__ bool has_bytes() const {
    return is_in(kBitsOfWidth<kBytes>);
  }

  __device__ __forceinline__ int bytes() const {
    return (has_bytes<4>() ? 4 : 0) | (has_bytes<2>() ? 2 : 0) | (has_bytes<1>() ? 1 : 0);
  }

  __device__ __forceinline__ Codec codec() const {
    return static_cast<Codec>(__ffs(static_cast<int>(bit_)) - 1);
  }

 private:
  __device__ __forceinline__ bool is_in(uint32_t bits) const { return (bit_ & bits) != 0; }

  uint32_t bit_;
};

}  // namespace optbench::kernels::cuda
