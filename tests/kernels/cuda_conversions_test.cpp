// The kernels' conversions against CUDA's own, which the GPU path uses and which run on a host too.
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>
#include <gtest/gtest.h>

#include "kernels/codecs.h"
#include "tests/support/format_table.h"

namespace optbench::test {
namespace {

using kernels::Codec;

float fp8_value(uint32_t code) {
  return __half2float(__nv_cvt_fp8_to_halfraw(static_cast<uint8_t>(code), __NV_E4M3));
}

bool agrees(float value) {
  const auto ours = [&](Codec codec) {
    return bits_by_class(kernels::decode(codec, kernels::encode_nearest(codec, value)));
  };
  return ours(Codec::bf16) == bits_by_class(__bfloat162float(__float2bfloat16_rn(value))) &&
         ours(Codec::fp16) == bits_by_class(__half2float(__float2half_rn(value))) &&
         ours(Codec::scaled_fp8) ==
             bits_by_class(fp8_value(__nv_cvt_float_to_fp8(value, __NV_SATFINITE, __NV_E4M3)));
}

TEST(CudaHostConversions, AgreeOnEveryCodeAndBoundary) {
  for (const DType dtype : {DType::bf16, DType::fp16, DType::fp8}) {
    for (const float value : FormatTable(dtype).boundaries()) ASSERT_TRUE(agrees(value)) << value;
  }
  for (uint32_t code = 0; code < 256; ++code) {
    ASSERT_EQ(bits_by_class(kernels::decode(Codec::scaled_fp8, code)),
              bits_by_class(fp8_value(code)))
        << code;
  }
}

TEST(FullCudaHostConversions, AgreeOnEveryFloat) {
  int64_t disagreements = 0;
  for (uint64_t bits = 0; bits >> 32 == 0; ++bits)
    disagreements += agrees(kernels::float_of(static_cast<uint32_t>(bits))) ? 0 : 1;
  EXPECT_EQ(disagreements, 0);
}

}  // namespace
}  // namespace optbench::test
