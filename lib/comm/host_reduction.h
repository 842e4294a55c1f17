#pragma once

#include <algorithm>

#include "kernels/cpu/kernel_set.h"
#include "lib/comm/communicator.h"

namespace optbench::comm {

// Reduces `other` into `into` elementwise, for communicators that do their own arithmetic.
inline void reduce_into(Reduction reduction, void* into, const void* other, size_t count) {
  using kernels::Codec;
  if (reduction == Reduction::max_uint32) {
    auto* maxima = static_cast<uint32_t*>(into);
    std::transform(maxima, maxima + count, static_cast<const uint32_t*>(other), maxima,
                   [](uint32_t a, uint32_t b) { return std::max(a, b); });
    return;
  }
  const Codec narrow = reduction == Reduction::sum_bf16 ? Codec::bf16 : Codec::fp16;
  // ThreadSanitizer sees this static's guard, but not the one in the uninstrumented kernel_sets().
  static const auto accumulate = kernels::cpu::kernel_sets().front().accumulate;
  accumulate({reduction == Reduction::sum_fp32 ? Codec::fp32 : narrow, into, other,
              static_cast<int64_t>(count)});
}

}  // namespace optbench::comm
