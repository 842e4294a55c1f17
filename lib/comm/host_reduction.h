#pragma once

#include <algorithm>

#include "kernels/codecs.h"
#include "lib/comm/communicator.h"

namespace optbench::comm {

template <class Code, class Combine>
void combine_codes(void* into, const void* other, size_t count, Combine combine) {
  auto* results = static_cast<Code*>(into);
  std::transform(results, results + count, static_cast<const Code*>(other), results, combine);
}

// Reduces `other` into `into` elementwise, for communicators that do their own arithmetic.
inline void reduce_into(Reduction reduction, void* into, const void* other, size_t count) {
  using kernels::Codec;
  if (reduction == Reduction::sum_fp32)
    return combine_codes<float>(into, other, count, std::plus());
  if (reduction == Reduction::max_uint32) {
    return combine_codes<uint32_t>(into, other, count,
                                   [](uint32_t a, uint32_t b) { return std::max(a, b); });
  }
  const Codec codec = reduction == Reduction::sum_bf16 ? Codec::bf16 : Codec::fp16;
  combine_codes<uint16_t>(into, other, count, [codec](uint16_t a, uint16_t b) {
    return static_cast<uint16_t>(encode_nearest(codec, decode(codec, a) + decode(codec, b)));
  });
}

}  // namespace optbench::comm
