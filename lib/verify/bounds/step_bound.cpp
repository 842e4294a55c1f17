#include "lib/verify/bounds/step_bound.h"

#include <algorithm>
#include <cmath>

#include "lib/core/host/vectorised.h"

namespace optbench::verify {
namespace {

// What fast math may add to a correctly rounded result: division is good to 2 ulps, and a square
// root, as a reciprocal root and a multiplication, to as much.
constexpr double kFastMath = 3 * kFp32Roundoff;

// No path through the formula has more roundings than this, so n of them compound to at most
// n * u / (1 - kLongestChain * u).
constexpr double kLongestChain = 16;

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

// Of the gradient after scaling and coupled decay, whose magnitude is `g`.
double gradient_error(const reference::GradientRule<double>& rule, const StepBound::Terms& t,
                      double grad, double old_p, double g) {
  const double s = std::fabs(rule.s);
  const double coupled_error = t.rounding * (2 * rule.wd * old_p + g) + t.underflow * (2 + rule.wd);
  return t.scaling * std::fabs(grad) * s + t.grad_underflow * (1 + s) +
         (rule.coupled * rule.wd > 0 ? coupled_error : 0);
}

OPTBENCH_VECTORISED void estimate_all(const reference::Sgd<double> sgd, const StepBound::Terms t,
                                      const TileInputs in, TileEstimates* __restrict out) {
  const double u = t.rounding;
  const double tiny = t.underflow;
  for (size_t i = 0; i < in.grad.size(); ++i) {
    const reference::Sgd<double>::Result next = sgd(in.grad[i], in.weight[i], in.first[i]);
    const double g = std::fabs(next.g);
    const double old = std::fabs(in.first[i]);
    const double buffer = std::fabs(next.buffer);
    const double direction = std::fabs(next.direction);
    const double g_error = gradient_error(sgd.gradient, t, in.grad[i], std::fabs(in.weight[i]), g);
    const double averaged_error =
        t.old_m * old + t.new_g * g + u * buffer + sgd.w * g_error + 4 * tiny;
    const double buffer_error = sgd.remembers > 0 ? averaged_error : g_error;
    const double ahead_error =
        g_error + sgd.mu * (buffer_error + 2 * u * buffer) + u * direction + 2 * tiny;
    const double direction_error = sgd.nesterov > 0 ? ahead_error : buffer_error;
    out->weight.value[i] = next.p;
    out->weight.bound[i] =
        sgd.lr * (direction_error + 2 * u * direction) + u * std::fabs(next.p) + 3 * tiny;
    out->first.value[i] = next.buffer;
    out->first.bound[i] = buffer_error;
    out->first_peak[i] = 2 * (g + g_error) + old;
    out->second_peak[i] = 0;
  }
}

OPTBENCH_VECTORISED void estimate_all(const reference::Adam<double> adam, const StepBound::Terms t,
                                      const TileInputs in, TileEstimates* __restrict out) {
  const double u = t.rounding;
  const double tiny = t.underflow;
  const double least_eps = std::max(adam.eps * (1 - 4 * u) - tiny, 0.0);
  const float* p = in.weight;
  const float* m = in.first;
  const float* v = in.second;
  for (size_t i = 0; i < in.grad.size(); ++i) {
    const reference::Adam<double>::Result next =
        adam(in.grad[i], p[i], m[i], v[i], in.second_max[i]);
    const double old_p = std::fabs(p[i]);
    const double g = std::fabs(next.g);
    const double g_error = gradient_error(adam.gradient, t, in.grad[i], old_p, g);
    const double square_error = g_error * (2 * g + g_error) + u * g * g + tiny;
    const double m_error = t.old_m * std::fabs(m[i]) + t.new_g * g + u * std::fabs(next.m) +
                           adam.w1 * g_error + 4 * tiny;
    const double v_error = t.old_v * std::fabs(v[i]) + t.new_g_squared * g * g + u * next.v +
                           adam.w2 * square_error + 4 * tiny;

    // A maximum is no further off than its operands.
    // The root is concave, so it moves further down than up; near zero, sqrt(e) <= root + gap.
    const double gap = std::sqrt(std::fabs(next.v_used - v_error));
    const double root_error = next.root - std::copysign(gap, next.v_used - v_error);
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
    out->first.value[i] = next.m;
    out->first.bound[i] = m_error;
    out->second.value[i] = next.v;
    out->second.bound[i] = v_error;
    out->second_max.value[i] = next.v_used;
    out->second_max.bound[i] = v_error;
    out->first_peak[i] = g + g_error + std::fabs(m[i]);
    out->second_peak[i] = std::max(g * g + square_error, next.v_used + v_error);
  }
}

}  // namespace

TileInputs tile_inputs(const Storage& storage, std::span<const float> grad,
                       const reference::StateView& before, size_t begin) {
  static constexpr std::array<float, kTileLength> kZeros{};
  const auto of = [&](Slot slot) {
    return storage.has(slot) ? before[slot].data() + begin : kZeros.data();
  };
  return {grad.subspan(begin, std::min(kTileLength, grad.size() - begin)), of(storage.weight()),
          of(first_moment_of(storage)), of(Slot::exp_avg_sq), of(Slot::max_exp_avg_sq)};
}

Estimates& estimates_of(Slot slot, TileEstimates& tile) {
  if (slot == Slot::param || slot == Slot::master) return tile.weight;
  if (slot == Slot::exp_avg_sq) return tile.second;
  return slot == Slot::max_exp_avg_sq ? tile.second_max : tile.first;
}

StepBound::StepBound(const reference::Update& update, DType math, std::optional<DType> scaling)
    : is_adam_(update.values.algorithm == Algorithm::adam), adam_(update), sgd_(update) {
  const Hyperparameters& values = update.values;
  const double u = unit_roundoff(math) / (1 - kLongestChain * unit_roundoff(math));
  const AverageTerms sgd_terms{
      2 * u * sgd_.mu, 2 * u * sgd_.w + std::fabs(values.dampening - as_fp32(values.dampening))};
  const AverageTerms first = is_adam_ ? average_terms(values.beta1, u) : sgd_terms;
  const AverageTerms second = average_terms(values.beta2, u);
  const auto correction = [&](double beta) {
    return values.bias_correction ? correction_error(beta, update.t) : 0;
  };
  const double k = adam_.k;
  // The unscaling factor and its product; the norm's sum, reciprocal and two products; the
  // clipping.
  const double in_place =
      scaling ? 7 * unit_roundoff(*scaling) / (1 - 7 * unit_roundoff(*scaling)) : 0;
  const double underflow = math == DType::fp16 ? 0x1p-25 : kFlushedToZero;
  terms_ = {.rounding = u,
            .underflow = underflow,
            .scaling = std::max(update.gradient_scale == 1 ? 0 : 3 * u, in_place),
            .grad_underflow = scaling == DType::fp16 ? 0x1p-24 : underflow,
            .old_m = first.old_value,
            .new_g = first.new_value,
            .old_v = second.old_value,
            .new_g_squared = second.new_value,
            .denominator = 5 * u + 2 * kFastMath + correction(values.beta2) / 2,
            .update = 7 * u + 2 * kFastMath + correction(values.beta1) +
                      (update.eps_is_corrected ? correction(values.beta2) / 2 : 0),
            .decay = k == 0 ? 0 : u + std::min(u, k) + 4 * u * k};
}

void StepBound::estimate(const TileInputs& inputs, TileEstimates& out) const {
  if (is_adam_) return estimate_all(adam_, terms_, inputs, &out);
  estimate_all(sgd_, terms_, inputs, &out);
}

StepBound::Shift StepBound::shift_from_stored(const TileEstimates& exact, size_t i, double first,
                                              double second) const {
  const auto update = [&](double m, double v) {
    if (!is_adam_) return sgd_.lr * (sgd_.nesterov > 0 ? sgd_.mu : 1) * m;
    return adam_.a * m / (std::sqrt(v) * adam_.c + adam_.eps);
  };
  const double shift = update(exact.first.value[i], is_adam_ ? exact.second_max.value[i] : 0) -
                       update(first, second);
  return {shift, std::fabs(shift) * (terms_.update + terms_.denominator)};
}

double StepBound::of_sum(Slot slot, double held, double change, double count) const {
  const double u = terms_.rounding;
  const double g_error = terms_.scaling + 3 * u;
  const double flushes = 8 * count * terms_.underflow;
  if (slot == Slot::exp_avg_sq)
    return (terms_.old_v + u) * held +
           (terms_.new_g_squared / adam_.w2 + 2 * u + g_error * (2 + g_error)) * change + flushes;
  if (slot == Slot::exp_avg || slot == Slot::momentum_buffer)
    return (terms_.old_m + u) * held +
           (terms_.new_g / (is_adam_ ? adam_.w1 : sgd_.w) + u + g_error) * change + flushes;
  if (!is_adam_) return u * held + (g_error + 6 * u) * change + flushes;
  const double d_error = terms_.denominator + 4 * u;
  if (d_error >= 1) return kInfinity;
  return (terms_.decay + u) * held + ((1 + terms_.update) / (1 - d_error) - 1 + u) * change +
         flushes * (1 + adam_.a);
}

// Under Nesterov an element is added to up to twice for each listing. Each addition rounds a value
// that is no larger than the element and all its listings together.
double StepBound::of_sparse_terms(Slot slot, const subject::SparseTerms& terms, double size,
                                  double count) const {
  const double roundings = 2 * terms.count * terms_.rounding;
  const double listed = count * terms.magnitude * std::max(1.0, std::fabs(sgd_.gradient.s));
  if (slot == Slot::momentum_buffer) return roundings * (size + listed);
  return roundings * (size + 3 * sgd_.lr * listed);
}

bool StepBound::shows_eps(const TileEstimates& exact, size_t i) const {
  const double root = std::sqrt(exact.second_max.value[i]) * adam_.c;
  const double update = std::fabs(exact.decayed_weight.value[i] - exact.weight.value[i]);
  return root == 0 || update * adam_.eps > exact.weight.bound[i] * root;
}

double StepBound::decay_in_weight() const {
  return is_adam_ ? adam_.k : sgd_.lr * decay_in_first();
}

double StepBound::decay_in_first() const {
  return adam_.gradient.coupled * adam_.gradient.wd * (is_adam_ ? adam_.w1 : sgd_.w);
}

}  // namespace optbench::verify
