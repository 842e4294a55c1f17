// Whole-array conversions and the sum of squares. Highway includes this once per target.
#if defined(OPTBENCH_KERNELS_CPU_ARRAYS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef OPTBENCH_KERNELS_CPU_ARRAYS_INL_H
#undef OPTBENCH_KERNELS_CPU_ARRAYS_INL_H
#else
#define OPTBENCH_KERNELS_CPU_ARRAYS_INL_H
#endif

#include <hwy/highway.h>

#include "kernels/cpu/codecs-inl.h"
#include "kernels/cpu/kernel_set.h"

HWY_BEFORE_NAMESPACE();
namespace optbench::kernels::cpu::HWY_NAMESPACE {

HWY_INLINE uint32_t code_at(Codec codec, const void* codes, int64_t at) {
  if (codec == Codec::fp32) return bits_of(static_cast<const float*>(codes)[at]);
  if (codec == Codec::scaled_fp8) return static_cast<const uint8_t*>(codes)[at];
  return static_cast<const uint16_t*>(codes)[at];
}

inline void widen(Codec codec, const void* codes, int64_t count, float scale, float* values) {
  const bool scaled = is_scaled(codec);
  int64_t at = 0;
  for (; at + lanes() <= count; at += lanes()) {
    const Floats value = load(codec, codes, at);
    hn::StoreU(scaled ? hn::Mul(value, floats(scale)) : value, FloatTag(), values + at);
  }
  for (; at < count; ++at) values[at] = decode(codec, code_at(codec, codes, at)) * scale;
}

inline void narrow(Codec codec, const float* values, int64_t count, float scale, void* codes) {
  const bool scaled = is_scaled(codec);
  int64_t at = 0;
  for (; at + lanes() <= count; at += lanes()) {
    const Floats value = hn::LoadU(FloatTag(), values + at);
    store_nearest(codec, scaled ? hn::Mul(value, floats(scale)) : value, codes, at);
  }
  for (; at < count; ++at) {
    const uint32_t code = encode_nearest(codec, values[at] * scale);
    if (codec == Codec::fp32) {
      static_cast<float*>(codes)[at] = float_of(code);
    } else if (codec == Codec::scaled_fp8) {
      static_cast<uint8_t*>(codes)[at] = static_cast<uint8_t>(code);
    } else {
      static_cast<uint16_t*>(codes)[at] = static_cast<uint16_t>(code);
    }
  }
}

// The square of an fp32 value is exact in double, so a fused multiply-add changes nothing.
template <Codec kCodec>
GradientSums sum_squares_of(const void* codes, int64_t count) {
  int64_t at = 0;
  double sum = 0;
  size_t zeros = 0;
#if HWY_TARGET != HWY_SCALAR && HWY_HAVE_FLOAT64
  const hn::Half<FloatTag> half;
  const hn::Rebind<double, decltype(half)> wide;
  auto sum0 = hn::Zero(wide);
  auto sum1 = hn::Zero(wide);
  auto sum2 = hn::Zero(wide);
  auto sum3 = hn::Zero(wide);
  for (; at + 2 * lanes() <= count; at += 2 * lanes()) {
    const Floats first = load(kCodec, codes, at);
    const Floats second = load(kCodec, codes, at + lanes());
    zeros += hn::CountTrue(FloatTag(), hn::Eq(first, floats(0))) +
             hn::CountTrue(FloatTag(), hn::Eq(second, floats(0)));
    const auto x0 = hn::PromoteTo(wide, hn::LowerHalf(half, first));
    const auto x1 = hn::PromoteTo(wide, hn::UpperHalf(half, first));
    const auto x2 = hn::PromoteTo(wide, hn::LowerHalf(half, second));
    const auto x3 = hn::PromoteTo(wide, hn::UpperHalf(half, second));
    sum0 = hn::MulAdd(x0, x0, sum0);
    sum1 = hn::MulAdd(x1, x1, sum1);
    sum2 = hn::MulAdd(x2, x2, sum2);
    sum3 = hn::MulAdd(x3, x3, sum3);
  }
  sum = hn::GetLane(hn::SumOfLanes(wide, hn::Add(hn::Add(sum0, sum1), hn::Add(sum2, sum3))));
#endif
  for (; at < count; ++at) {
    const double value = decode(kCodec, code_at(kCodec, codes, at));
    sum += value * value;
    zeros += value == 0 ? 1 : 0;
  }
  return {sum, static_cast<int64_t>(zeros)};
}

inline GradientSums sum_squares(Codec codec, const void* codes, int64_t count) {
  if (codec == Codec::fp32) return sum_squares_of<Codec::fp32>(codes, count);
  if (codec == Codec::bf16) return sum_squares_of<Codec::bf16>(codes, count);
  return sum_squares_of<Codec::fp16>(codes, count);
}

}  // namespace optbench::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
