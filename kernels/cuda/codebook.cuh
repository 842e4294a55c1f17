// The 8-bit codebook of kernels/codebook.h, for a packet. Each file that includes this gets its own
// copy of the tables in device memory.
#pragma once

#include <cstdint>

#include "kernels/codebook.h"
#include "kernels/cuda/conversions.cuh"

namespace optbench::kernels::cuda {

__device__ __forceinline__ const CodeTable& table_of(CodecBit codec) {
  return code_table(codec.is(Codec::signed_codebook) ? Codec::signed_codebook
                                                     : Codec::unsigned_codebook);
}

// The codes that nearest_code gives, from values that are already divided by their scale. The float
// maximum clamps a NaN as that function does, in a third of its instructions.
__device__ __forceinline__ void encode_packet(const CodeTable& table, const GroupValues& quotients,
                                              Packet& packet) {
  const auto sum = [&](int i) {
    const uint32_t negative = 0 - (bits_of(quotients[i]) >> 31);
    const uint32_t magnitude = bits_of(
        fminf(fmaxf(fabsf(quotients[i]), float_of(kLeastBucketBits)), float_of(kLastBucketBits)));
    const int64_t index = (magnitude >> 16) + (negative & kBucketsPerSign);
    return table.bucket[index - (kLeastBucketBits >> 16)] + (magnitude ^ negative);
  };
  packet.take(__byte_perm(upper_halves(sum(0), sum(1)), upper_halves(sum(2), sum(3)), 0x6420));
}

}  // namespace optbench::kernels::cuda
