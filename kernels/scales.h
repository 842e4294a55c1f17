// The scale that maps a block's largest finite magnitude to the top of its format.
#pragma once

#include <cstdint>

#include "kernels/codecs.h"

namespace optbench::kernels {

struct Scale {
  float encode = 1;  // code = round(value * encode), or for a codebook round(value / encode)
  float decode = 1;  // value = code * decode; this is the one that is stored
};

// Magnitudes order as their bits do. Infinities and NaNs count as zero, so that one bad value does
// not ruin the scale of its whole block.
OPTBENCH_INLINE uint32_t finite_magnitude_bits(float value) {
  const uint32_t magnitude = bits_of(value) & kMagnitudeMask;
  return magnitude < kInfinityBits ? magnitude : 0;
}

// For a codebook, torchao's rule. For the others, Transformer Engine's, with a floor that keeps the
// reciprocal finite.
OPTBENCH_INLINE Scale scale_for(Codec codec, uint32_t amax_bits) {
  if (is_codebook(codec)) {
    const float amax = greater(float_of(amax_bits), 1e-12F);
    return {amax, amax};
  }
  const bool fp8 = codec == Codec::scaled_fp8;
  const float step = greater(float_of(amax_bits) / (fp8 ? 448.0F : 32752.0F), 0x1p-126F);
  const float encode = 1.0F / step;
  return {encode, fp8 ? 1.0F / encode : step};
}

}  // namespace optbench::kernels
