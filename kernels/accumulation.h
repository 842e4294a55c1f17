#pragma once

#include <cstdint>

#include "kernels/formats.h"

namespace optbench::kernels {

// sums = (sums + addends) * factor in fp32, rounded to nearest in the arrays' format. fp32 has over
// twice the digits of bf16 and fp16, so a plain sum equals one that was rounded only once.
struct Accumulation {
  Codec codec = Codec::fp32;  // fp32, bf16 or fp16
  void* sums = nullptr;
  const void* addends = nullptr;  // null: only the factor applies
  int64_t length = 0;
  float factor = 1;
};

}  // namespace optbench::kernels
