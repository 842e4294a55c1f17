// The terms that every rule's step bound is built from. A bound counts the roundings that an honest
// step can make, and has no tuned constant. It admits fused multiply-adds, a lerp, multiplying by a
// reciprocal, fast math, flushed subnormals, betas and bias corrections in fp32, and 16-bit
// arithmetic where the optimizer declares it.
//
// The derivations here and in rules/ use these names:
//   u     the arithmetic's unit roundoff (2^-24 in fp32) over 1 - 16u, so that the errors of up to
//         16 roundings may simply be added
//   e(x)  the bound on the error of x; a prime marks a value after the step
//   F     kFastMath, which fast math may add to a division or a root
// Each operation may also lose Roundoff::underflow, which the derivations leave out. The rounding
// to a storage format is added afterwards, by storage_bound.cpp.
//
// The gradient g:
//   e(g) = 3u |g| if it is scaled, since unscaling and clipping may be separate products;
//          7u |g| if another trainer clips it, with the u of the dtype that it clips in;
//          and u (2 wd |p| + |g|) more under a coupled weight decay wd of the weight p.
// An average x' = beta x + w y, where w = 1 - beta and h is the error of beta in fp32:
//   e(x') = u (max(2 beta, 3w) |x| + 3w |y| + |x'|) + h (|x| + |y|) + w e(y)
#include "lib/verify/bounds/step_bound.h"

#include <algorithm>
#include <cmath>

namespace optbench::verify {
namespace {

// No path through a formula has more roundings than this.
constexpr double kLongestChain = 16;
// The unscaling factor and its product; the norm's sum, reciprocal and two products; the clipping.
constexpr double kRoundingsInClipping = 7;

// In a chain of up to `length` roundings, any n compound to at most n times this.
double compounded(DType dtype, double length) {
  return unit_roundoff(dtype) / (1 - length * unit_roundoff(dtype));
}

}  // namespace

TileInputs tile_inputs(const Storage& storage, std::span<const float> grad,
                       const reference::StateView& before, size_t begin) {
  static constexpr std::array<float, kTileLength> kZeros{};
  TileInputs inputs{grad.subspan(begin, std::min(kTileLength, grad.size() - begin)),
                    before[storage.weight()].data() + begin,
                    {},
                    begin};
  inputs.moments.fill(kZeros.data());
  const std::vector<SlotSpec>& moments = storage.rule().slots;
  for (size_t k = 0; k < moments.size(); ++k) {
    if (storage.has(moments[k].slot)) inputs.moments.at(k) = before[moments[k].slot].data() + begin;
  }
  return inputs;
}

Roundoff::Roundoff(const reference::Update& update, DType math, std::optional<DType> scaled_in)
    : dtype(math),
      rounding(compounded(math, kLongestChain)),
      underflow(math == DType::fp16 ? 0x1p-25 : kFlushedToZero),
      scaling(std::max(
          update.gradient_scale == 1 ? 0 : 3 * rounding,
          scaled_in ? kRoundingsInClipping * compounded(*scaled_in, kRoundingsInClipping) : 0)),
      grad_underflow(scaled_in == DType::fp16 ? 0x1p-24 : underflow) {}

// Each product has its constant's rounding and its own; as a lerp, both operands share the
// weight's, the difference's and the product's. A beta that was rounded to fp32 shifts both
// weights.
Roundoff::Average Roundoff::of_average(double beta) const {
  return {rounding * std::max(2 * beta, 3 * (1 - beta)) + fp32_shift(beta),
          rounding * 3 * (1 - beta) + fp32_shift(beta)};
}

// The decay may be subtracted as k p, or applied as a factor 1 - k. That factor's own rounding is
// at most u, and at most k, since 1 is exact.
double Roundoff::of_decay(double k) const {
  return k == 0 ? 0 : rounding + std::min(rounding, k) + 4 * rounding * k;
}

double Roundoff::of_summed_average(Average average, double w, double term_error, double held,
                                   double change) const {
  return (average.old_value + rounding) * held +
         (average.new_value / w + rounding + term_error) * change;
}

double fp32_power_error(double beta, int64_t t) {
  const double from_rounded = reference::integer_power(static_cast<float>(beta), t);
  const double roundings = std::max(static_cast<double>(t), 8.0) * kFp32Roundoff;
  return std::fabs(reference::integer_power(beta, t) - from_rounded) +
         from_rounded * std::expm1(std::min(roundings, 1.0));
}

double correction_error(double beta, const reference::Update& update) {
  if (!update.values.bias_correction) return 0;
  const double power = reference::integer_power(beta, update.t);
  const double relative = fp32_power_error(beta, update.t) / (1 - power);
  return relative < 1 ? relative / (1 - relative) : kInfinity;
}

std::unique_ptr<StepBound> make_step_bound(const reference::Update& update, DType math,
                                           std::optional<DType> scaling) {
#define OPTBENCH_MAKER(name) &make_##name##_bound,
  static constexpr std::array kMakers{OPTBENCH_RULES(OPTBENCH_MAKER)};
#undef OPTBENCH_MAKER
  return kMakers.at(static_cast<size_t>(update.values.algorithm))(update, {update, math, scaling});
}

// Under Nesterov an element is added to up to twice for each listing. Each addition rounds a value
// that is no larger than the element and all its listings together.
double sparse_error(const reference::Update& update, const subject::Arithmetic& arithmetic,
                    Slot slot, double size, double count) {
  if (!arithmetic.sparse) return 0;
  const double roundings =
      2 * arithmetic.sparse->count * compounded(arithmetic.math, kLongestChain);
  const double listed =
      count * arithmetic.sparse->magnitude * std::max<double>(1, std::fabs(update.gradient_scale));
  return roundings * (size + (is_weight(slot) ? 3 * update.values.lr : 1) * listed);
}

}  // namespace optbench::verify
