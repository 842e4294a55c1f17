#include "lib/verify/adam_bound.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "lib/core/vectorised.h"
#include "lib/reference/rounding.h"

namespace optbench::verify {
namespace {

constexpr double kFp32Roundoff = 0x1p-24;
constexpr double kFlushedToZero = 0x1p-126;
constexpr double kInfinity = std::numeric_limits<double>::infinity();

// What fast math may add to a correctly rounded result: division is good to 2 ulps, and a square
// root, as a reciprocal root and a multiplication, to as much.
constexpr double kFastMath = 3 * kFp32Roundoff;

// No path through the formula has more roundings than this, so n of them compound to at most
// n * u / (1 - kLongestChain * u).
constexpr double kLongestChain = 16;

double unit_roundoff(DType dtype) { return std::ldexp(1.0, -traits(dtype).mantissa_bits - 1); }

double as_fp32(double value) { return static_cast<double>(static_cast<float>(value)); }

// The relative error of 1 - beta^t when beta is first rounded to fp32 and the power is taken in
// fp32: by a running product (t roundings) or by powf (4 ulps).
double correction_error(double beta, int64_t step) {
  const double power = reference::integer_power(beta, step);
  const double from_rounded = reference::integer_power(as_fp32(beta), step);
  const double roundings = std::max(static_cast<double>(step), 8.0) * kFp32Roundoff;
  const double error =
      std::fabs(power - from_rounded) + from_rounded * std::expm1(std::min(roundings, 1.0));
  const double relative = error / (1 - power);
  return relative < 1 ? relative / (1 - relative) : kInfinity;
}

struct AverageTerms {
  double old_value;
  double new_value;
};

// For beta * x + (1 - beta) * y: each product has its constant's rounding and its own; as a lerp,
// both operands share the weight's, the difference's and the product's. A beta that was rounded to
// fp32 shifts both weights.
AverageTerms average_terms(double beta, double rounding) {
  const double shift = std::fabs(beta - as_fp32(beta));
  return {rounding * std::max(2 * beta, 3 * (1 - beta)) + shift, rounding * 3 * (1 - beta) + shift};
}

OPTBENCH_VECTORISED void estimate_all(const reference::Adam<double> adam, const AdamBound::Terms t,
                                      std::span<const float> grad, const float* p, const float* m,
                                      const float* v, TileEstimates* __restrict out) {
  const double u = t.rounding;
  const double tiny = t.underflow;
  const double l2 = adam.coupled() ? adam.wd : 0;
  const double least_eps = std::max(adam.eps * (1 - 4 * u) - tiny, 0.0);
  for (size_t i = 0; i < grad.size(); ++i) {
    const reference::Adam<double>::Result next = adam(grad[i], p[i], m[i], v[i]);
    const double old_p = std::fabs(p[i]);
    const double g = std::fabs(next.g);
    const double coupled_error = u * (2 * l2 * old_p + g) + tiny * (2 + l2);
    const double g_error = t.scaling * std::fabs(grad[i] * adam.s) + tiny * (1 + adam.s) +
                           (l2 > 0 ? coupled_error : 0);
    const double square_error = g_error * (2 * g + g_error) + u * g * g + tiny;
    const double m_error = t.old_m * std::fabs(m[i]) + t.new_g * g + u * std::fabs(next.m) +
                           adam.w1 * g_error + 4 * tiny;
    const double v_error = t.old_v * std::fabs(v[i]) + t.new_g_squared * g * g + u * next.v +
                           adam.w2 * square_error + 4 * tiny;

    // The root is concave, so it moves further down than up; near zero, sqrt(e) <= root + gap.
    const double gap = std::sqrt(std::fabs(next.v - v_error));
    const double root_error = next.root - std::copysign(gap, next.v - v_error);
    const double d_error = adam.c * (root_error + (next.root + root_error) * t.denominator) +
                           u * (3 * adam.eps + next.d) + 3 * tiny;
    const double least_d = std::max(next.d - d_error, least_eps);
    const double ratio = std::fabs(next.ratio);
    const double update_error =
        (adam.a * (m_error + ratio * d_error) + tiny * (1 + adam.a)) / least_d;

    const double decayed = p[i] - adam.k * p[i];
    const double decay_error = t.decay * old_p + tiny * (4 + adam.a);
    out->weight.value[i] = next.p;
    out->weight.bound[i] = update_error + (adam.a * ratio + update_error) * t.update + decay_error +
                           u * std::fabs(next.p);
    out->decayed_weight.value[i] = decayed;
    out->decayed_weight.bound[i] = decay_error + u * std::fabs(decayed);
    out->exp_avg.value[i] = next.m;
    out->exp_avg.bound[i] = m_error;
    out->exp_avg_sq.value[i] = next.v;
    out->exp_avg_sq.bound[i] = v_error;
    out->first_peak[i] = g + g_error + std::fabs(m[i]);
    out->second_peak[i] = std::max(g * g + square_error, next.v + v_error);
  }
}

struct Spacing {
  bool scaled;      // a scale moves the binades, so only the worst place in one can be assumed
  double least;     // the smallest normal magnitude
  double share;     // of a magnitude's binade that rounding can take
  double relative;  // from multiplying by scales in fp32
};

OPTBENCH_VECTORISED void widen_all(const Spacing spacing, const double* __restrict value,
                                   std::span<double> bound) {
  for (size_t i = 0; i < bound.size(); ++i) {
    const double magnitude = std::fabs(value[i]) + bound[i];
    const double binade = spacing.scaled ? magnitude : reference::binade(magnitude);
    bound[i] += std::max(binade, spacing.least) * spacing.share + magnitude * spacing.relative +
                kFlushedToZero;
  }
}

}  // namespace

AdamBound::AdamBound(const Hyperparameters& values, int64_t step, float grad_scale, DType math)
    : exact_(values, step, grad_scale) {
  const double u = unit_roundoff(math) / (1 - kLongestChain * unit_roundoff(math));
  const AverageTerms first = average_terms(values.beta1, u);
  const AverageTerms second = average_terms(values.beta2, u);
  const double k = exact_.k;
  terms_ = {.rounding = u,
            .underflow = math == DType::fp16 ? 0x1p-25 : kFlushedToZero,
            .scaling = grad_scale == 1 ? 0 : 3 * u,
            .old_m = first.old_value,
            .new_g = first.new_value,
            .old_v = second.old_value,
            .new_g_squared = second.new_value,
            .denominator = 5 * u + 2 * kFastMath + correction_error(values.beta2, step) / 2,
            .update = 7 * u + 2 * kFastMath + correction_error(values.beta1, step),
            .decay = k == 0 ? 0 : u + std::min(u, k) + 4 * u * k};
}

void AdamBound::estimate(std::span<const float> grad, const float* p, const float* m,
                         const float* v, TileEstimates& out) const {
  estimate_all(exact_, terms_, grad, p, m, v, &out);
}

void allow_for_storage(const SlotFormat& format, DType math, float amax, size_t begin, size_t end,
                       Estimates& estimates) {
  const bool stochastic = format.rounding == Rounding::stochastic;
  if (format.lossless() || (format.dtype == math && !format.scaled && !stochastic)) return;
  const double u = unit_roundoff(format.dtype);
  Spacing spacing{format.scaled, std::ldexp(1.0, traits(format.dtype).min_exponent),
                  stochastic ? 2 * u : u, 0};
  if (format.scaled) {
    // The largest value lost at most 2u when it was stored; 4u also covers the scale's roundings.
    const double scale = amax / (reference::scaled_range(format.dtype) * (1 - 4 * u));
    spacing.least *= std::max(scale, kFlushedToZero);
    spacing.relative = 5 * kFp32Roundoff;
  }
  widen_all(spacing, estimates.value.data() + begin,
            std::span(estimates.bound).subspan(begin, end - begin));
}

}  // namespace optbench::verify
