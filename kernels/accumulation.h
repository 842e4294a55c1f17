#pragma once

#include <cstdint>

#include "kernels/formats.h"

namespace optbench::kernels {

// sums = (sums + addends) * factor in fp32, rounded to nearest in the arrays' format. fp32 has more
// than twice the digits of the others, so a plain sum is as if it were rounded once.
struct Accumulation {
  Codec codec = Codec::fp32;  // or bf16 or fp16
  void* sums = nullptr;
  const void* addends = nullptr;  // null: only the factor applies
  int64_t length = 0;
  float factor = 1;
};

}  // namespace optbench::kernels
