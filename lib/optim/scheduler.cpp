#include "lib/optim/scheduler.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <numbers>

#include "lib/core/errors.h"

namespace optbench::optim {
namespace {

double ratio(int64_t part, int64_t whole) {
  return static_cast<double>(part) / static_cast<double>(whole);
}

double between(double from, double to, double share) { return from + share * (to - from); }

// Falls from 1 to 0 as `progress` goes from 0 to 1.
double half_cosine(double progress) { return (1 + std::cos(std::numbers::pi * progress)) / 2; }

double wsd_share(const Schedule& schedule, int64_t position) {
  const int64_t into_decay = position - (schedule.decay_steps - schedule.wsd_steps);
  if (into_decay <= 0) return 1;
  const double progress = ratio(into_decay, schedule.wsd_steps);
  switch (schedule.wsd_style) {
    case WsdStyle::linear:
      return 1 - progress;
    case WsdStyle::cosine:
      return half_cosine(progress);
    case WsdStyle::minus_sqrt:
      return 1 - std::sqrt(progress);
    default:
      return std::exp2(1 - progress) - 1;
  }
}

double cyclic_factor(const Schedule& schedule, int64_t position) {
  int64_t offset = position;
  for (const Cycle& cycle : schedule.cycles) {
    if (offset > cycle.length) {
      offset -= cycle.length;
      continue;
    }
    if (offset < cycle.warm_up)
      return between(cycle.start, cycle.max, ratio(offset, cycle.warm_up));
    const int64_t span = cycle.length - cycle.warm_up;
    const bool linear = schedule.style == LrStyle::lambda_linear;
    return between(cycle.min, cycle.max,
                   linear ? ratio(cycle.length - offset, span)
                          : half_cosine(ratio(offset - cycle.warm_up, span)));
  }
  throw InputError(fmt::format("the schedule's last cycle ended before step {}", position));
}

}  // namespace

double scheduled_lr(const Schedule& schedule, const ParamGroup& group, int64_t position) {
  const double peak = group.values.lr;
  const int64_t warmup = schedule.warmup_steps;
  if (schedule.is_cyclic()) return peak * cyclic_factor(schedule, position);
  if (warmup > 0 && position <= warmup)
    return between(schedule.warmup_init, peak, ratio(position, warmup));
  if (schedule.style == LrStyle::constant) return peak;
  if (position > schedule.decay_steps) return group.min_lr;
  const double progress = ratio(position - warmup, schedule.decay_steps - warmup);
  switch (schedule.style) {
    case LrStyle::inverse_square_root:
      return std::max(group.min_lr, peak * std::sqrt(ratio(std::max<int64_t>(warmup, 1),
                                                           std::max<int64_t>(position, 1))));
    case LrStyle::linear:
      return between(group.min_lr, peak, 1 - progress);
    case LrStyle::cosine:
      return between(group.min_lr, peak, half_cosine(progress));
    default:
      return between(group.min_lr, peak, wsd_share(schedule, position));
  }
}

double scheduled_weight_decay(const Schedule& schedule, const ParamGroup& group, int64_t position) {
  if (!schedule.weight_decay) return group.values.weight_decay;
  const WeightDecayRamp& ramp = *schedule.weight_decay;
  if (position > ramp.steps) return ramp.end;
  const double progress = ratio(position, ramp.steps);
  return between(ramp.start, ramp.end,
                 ramp.style == WeightDecayStyle::cosine
                     ? (1 - std::cos(std::numbers::pi * progress)) / 2
                     : progress);
}

}  // namespace optbench::optim
