#include "lib/reference/controller.h"

#include <algorithm>
#include <cmath>
#include <numbers>

namespace optbench::reference {
namespace {

constexpr double kPi = std::numbers::pi;

double real(int64_t count) { return static_cast<double>(count); }

double lambda_factor(const Schedule& schedule, int64_t t) {
  size_t index = 0;
  for (; t > schedule.cycles.at(index).length; ++index) t -= schedule.cycles[index].length;
  const Cycle& cycle = schedule.cycles[index];
  const double n = real(t);
  const double w = real(cycle.warm_up);
  const double c = real(cycle.length);
  if (n < w) return cycle.start + n / w * (cycle.max - cycle.start);
  const double k = schedule.style == LrStyle::lambda_linear
                       ? (c - n) / (c - w)
                       : (1 + std::cos(kPi * ((n - w) / (c - w)))) / 2;
  return cycle.min + k * (cycle.max - cycle.min);
}

// How far the lr is from min_lr (0) toward its peak (1).
double decay_share(const Schedule& schedule, double t) {
  const double end = real(schedule.decay_steps);
  const bool wsd = schedule.style == LrStyle::wsd;
  const double start = wsd ? end - real(schedule.wsd_steps) : real(schedule.warmup_steps);
  if (t <= start) return 1;
  const double q = (t - start) / (end - start);
  if (wsd ? schedule.wsd_style == WsdStyle::linear : schedule.style == LrStyle::linear)
    return 1 - q;
  if (!wsd || schedule.wsd_style == WsdStyle::cosine) return (1 + std::cos(kPi * q)) / 2;
  return schedule.wsd_style == WsdStyle::minus_sqrt ? 1 - std::sqrt(q) : std::exp2(1 - q) - 1;
}

double lr_at(const ParamGroup& group, const Schedule& schedule, int64_t applied) {
  const double max = group.values.lr;
  const double t = real(applied);
  const double w = real(schedule.warmup_steps);
  if (schedule.is_cyclic()) return max * lambda_factor(schedule, applied);
  if (w > 0 && t <= w) return schedule.warmup_init + t / w * (max - schedule.warmup_init);
  if (schedule.style == LrStyle::constant) return max;
  if (applied > schedule.decay_steps) return group.min_lr;
  if (schedule.style == LrStyle::inverse_square_root)
    return std::max(max * std::sqrt(std::max(w, 1.0) / std::max(t, 1.0)), group.min_lr);
  return group.min_lr + decay_share(schedule, t) * (max - group.min_lr);
}

double weight_decay_at(const WeightDecayRamp& ramp, int64_t applied) {
  const double r = real(applied) / real(ramp.steps);
  if (r > 1) return ramp.end;
  const double k = ramp.style == WeightDecayStyle::cosine ? (1 - std::cos(kPi * r)) / 2 : r;
  return ramp.start + k * (ramp.end - ramp.start);
}

}  // namespace

Hyperparameters values_in_force(const ParamGroup& group, const Schedule& schedule,
                                int64_t applied) {
  Hyperparameters values = group.values;
  values.lr = lr_at(group, schedule, applied) * group.lr_mult;
  if (schedule.weight_decay) values.weight_decay = weight_decay_at(*schedule.weight_decay, applied);
  values.weight_decay *= group.wd_mult;
  return values;
}

void Controller::record(bool skipped, const std::vector<int64_t>& steps) {
  if (!skipped) {
    ++applied_;
    std::transform(steps.begin(), steps.end(), updates_.begin(), updates_.begin(),
                   [](int64_t t, int64_t count) { return std::max(t, count); });
  }
  if (!scaling_.dynamic) return;
  clean_in_a_row_ = skipped ? 0 : clean_in_a_row_ + 1;
  overflows_since_growth_ += skipped ? 1 : 0;
  if (skipped && overflows_since_growth_ >= scaling_.hysteresis)
    loss_scale_ = std::max(scaling_.min_scale, 0.5 * loss_scale_);
  if (clean_in_a_row_ == scaling_.window) {
    loss_scale_ = std::min(kMaxLossScale, 2 * loss_scale_);
    clean_in_a_row_ = overflows_since_growth_ = 0;
  }
}

}  // namespace optbench::reference
