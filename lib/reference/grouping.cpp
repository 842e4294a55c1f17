#include "lib/reference/grouping.h"

namespace optbench::reference {

ParamGroup settings_for(const std::string& name, const Shape& shape, bool is_embedding_or_output,
                        ParamGroup base, const GroupingRules& rules) {
  bool exempt = false;
  if (rules.no_weight_decay_cond) {
    exempt = rules.no_weight_decay_cond(name, shape);
  } else if (rules.decay_policy == DecayPolicy::megatron) {
    exempt = name.ends_with(".bias") || shape.size() == 1;
  } else if (rules.decay_policy == DecayPolicy::matrices) {
    exempt = shape.size() < 2;
  } else if (rules.decay_policy == DecayPolicy::names) {
    for (const std::string& part : rules.no_decay_names)
      exempt = exempt || name.find(part) != std::string::npos;
  }
  if (exempt) base.wd_mult = 0;
  if (rules.scale_lr_cond && rules.scale_lr_cond(name, shape)) base.lr_mult *= rules.lr_mult;
  for (const LrOverride& rule : rules.lr_overrides) {
    if (!rule.pattern.matches(name)) continue;
    base.values.lr = rule.lr;
    return base;
  }
  if (is_embedding_or_output && rules.decoupled_lr) {
    base.values.lr = *rules.decoupled_lr;
    if (rules.decoupled_min_lr) base.min_lr = *rules.decoupled_min_lr;
  }
  return base;
}

}  // namespace optbench::reference
