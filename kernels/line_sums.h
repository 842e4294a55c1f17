// Sums of squares over the rows and the columns of a stack of matrices, as Adafactor takes them.
//
// The sums are in double and in any order. A square of an fp32 value is exact in double, so the
// caller can tell whether the order could change a sum's root, as grad_norm.h does for the norm.
#pragma once

#include <cstdint>

#include "kernels/codecs.h"

namespace optbench::kernels {

// An array of gradients or weights, in any format that the library stores those in.
struct CodedValues {
  Codec codec = Codec::fp32;
  const void* codes = nullptr;
  const float* scales = nullptr;
  int64_t scale_length = 1;         // how many values share a scale
  const uint16_t* param = nullptr;  // of which `codes` are the rest, under a split master
};

OPTBENCH_INLINE float value_at(const CodedValues& values, int64_t index) {
  if (values.codec == Codec::fp32) return static_cast<const float*>(values.codes)[index];
  const uint16_t code = static_cast<const uint16_t*>(values.codes)[index];
  if (is_split(values.codec)) return join_master(values.codec, {values.param[index], code});
  const float value = decode(values.codec, code);
  return is_scaled(values.codec) ? value * values.scales[index / values.scale_length] : value;
}

// Makes quotients[i] = values[i] * scale / max(the root of its row * that of its column, least).
struct LineDivision {
  float* quotients = nullptr;
  const float* row_roots = nullptr;
  const float* column_roots = nullptr;
  float scale = 1;
  float least = 0;
};

// A NaN root stays NaN.
OPTBENCH_INLINE float quotient_of(float value, float scale, float row_root, float column_root,
                                  float least) {
  return value * scale / greater(row_root * column_root, least);
}

struct LineSums {
  CodedValues values;
  int64_t length = 0;  // the last row may be short
  int64_t rows = 1;    // of one matrix
  int64_t columns = 1;
  double* row_sums = nullptr;
  double* column_sums = nullptr;  // of each matrix; null if they are not wanted
  LineDivision division = {};     // if it has quotients, the sums are of those

  OPTBENCH_INLINE int64_t all_rows() const { return (length + columns - 1) / columns; }
  OPTBENCH_INLINE int64_t matrices() const { return (all_rows() + rows - 1) / rows; }
};

}  // namespace optbench::kernels
