#include "lib/core/schedule.h"

#include <fmt/format.h>

#include "lib/core/errors.h"
#include "lib/core/require.h"

namespace optbench {
namespace {

void validate_cycles(const Schedule& schedule) {
  if (schedule.cycles.empty()) throw InputError("a lambda schedule needs at least one cycle");
  if (schedule.warmup_steps > 0)
    throw InputError("a lambda schedule has its own warm-up, in each cycle");
  for (const Cycle& cycle : schedule.cycles) {
    if (cycle.warm_up < 0 || cycle.warm_up >= cycle.length) {
      throw InputError(fmt::format("a cycle's warm-up ({}) must be shorter than its length ({})",
                                   cycle.warm_up, cycle.length));
    }
    for (const double factor : {cycle.start, cycle.max, cycle.min})
      require_non_negative("a cycle's factor", factor);
  }
}

void validate(const WeightDecayRamp& ramp) {
  require_non_negative("the start weight decay", ramp.start);
  require_non_negative("the end weight decay", ramp.end);
  if (ramp.start > ramp.end)
    throw InputError("the start weight decay must not exceed the end weight decay");
  if (ramp.style == WeightDecayStyle::constant && ramp.start != ramp.end) {
    throw InputError(
        "a constant weight decay must start and end at one value; choose linear or cosine");
  }
  if (ramp.steps < 1) throw InputError("a weight decay schedule needs at least one step");
}

}  // namespace

void validate(const ParamGroup& group, const Schedule& schedule) {
  validate(group);
  if (schedule.warmup_steps > 0 && schedule.warmup_init > group.values.lr) {
    throw InputError(fmt::format("the warm-up's initial lr ({}) must not exceed a group's lr ({})",
                                 schedule.warmup_init, group.values.lr));
  }
}

void validate(const Schedule& schedule) {
  require_non_negative("the warm-up's initial lr", schedule.warmup_init);
  require_non_negative("the number of warm-up steps", static_cast<double>(schedule.warmup_steps));
  if (schedule.weight_decay) validate(*schedule.weight_decay);
  if (schedule.is_cyclic()) return validate_cycles(schedule);
  if (schedule.style != LrStyle::constant && schedule.warmup_steps >= schedule.decay_steps) {
    throw InputError(fmt::format("the warm-up ({} steps) must end before the decay does ({})",
                                 schedule.warmup_steps, schedule.decay_steps));
  }
  const int64_t room = schedule.decay_steps - schedule.warmup_steps;
  if (schedule.style == LrStyle::wsd && (schedule.wsd_steps < 1 || schedule.wsd_steps > room)) {
    throw InputError(fmt::format("WSD's final decay must take from 1 to {} steps, not {}", room,
                                 schedule.wsd_steps));
  }
}

}  // namespace optbench
