#include "lib/core/hyperparameters.h"

#include <stdexcept>

#include "lib/core/require.h"
#include "lib/core/rule_spec.h"

namespace optbench {

double Hyperparameters::operator[](std::string_view field) const {
  const FieldSpec* found = rule_of(algorithm).field(field);
  if (found == nullptr) throw std::logic_error(fmt::format("the rule has no field {}", field));
  return found->of(*this);
}

void validate(const Hyperparameters& values) {
  require_non_negative("lr", values.lr);
  require_non_negative("weight_decay", values.weight_decay);
  const RuleSpec& rule = rule_of(values);
  for (const FieldSpec& field : rule.fields) {
    const double value = field.of(values);
    (field.range == FieldSpec::Range::fraction ? require_fraction : require_non_negative)(
        field.name, value);
    if (value != 0 && !field.needs.empty() && values[field.needs] == 0)
      throw InputError(fmt::format("{} needs a {}", field.name, field.needs));
    if (value != 0 && !field.excludes.empty() && values[field.excludes] != 0)
      throw InputError(fmt::format("{} takes no {}", field.name, field.excludes));
  }
}

void validate(const ParamGroup& group) {
  validate(group.values);
  require_non_negative("min_lr", group.min_lr);
  require_non_negative("lr_mult", group.lr_mult);
  require_non_negative("wd_mult", group.wd_mult);
  if (group.min_lr > group.values.lr) {
    throw InputError(fmt::format("min_lr ({}) must not exceed a group's lr ({})", group.min_lr,
                                 group.values.lr));
  }
}

}  // namespace optbench
