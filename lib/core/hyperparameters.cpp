#include "lib/core/hyperparameters.h"

#include <stdexcept>

#include "lib/core/require.h"
#include "lib/core/rule_spec.h"

namespace optbench {
namespace {

const FieldSpec& field_named(Algorithm algorithm, std::string_view field) {
  const FieldSpec* found = rule_of(algorithm).field(field);
  if (found == nullptr) throw std::logic_error(fmt::format("the rule has no field {}", field));
  return *found;
}

void require_in_range(const FieldSpec& field, double value) {
  using Range = FieldSpec::Range;
  if (field.range == Range::fraction) return require_fraction(field.name, value);
  const auto require_whole = [&](double least, double most) {
    if (!(value >= least && value <= most) || value != std::floor(value))
      throw InputError(fmt::format("{} must be a whole number from {} to {}, not {}", field.name,
                                   least, most, value));
  };
  if (field.range == Range::count) return require_whole(1, FieldSpec::kMostCount);
  if (field.range == Range::choice)
    return require_whole(0, static_cast<double>(field.choices.size() - 1));
  if (field.range != Range::real) return require_non_negative(field.name, value);
  if (!std::isfinite(value))
    throw InputError(fmt::format("{} must be finite, not {}", field.name, value));
}

}  // namespace

double Hyperparameters::operator[](std::string_view field) const {
  return field_named(algorithm, field).of(*this);
}

void Hyperparameters::set(std::string_view field, double value) {
  field_named(algorithm, field).set(*this, value);
}

const std::string& Hyperparameters::choice(std::string_view field) const {
  return field_named(algorithm, field).choices.at(static_cast<size_t>((*this)[field]));
}

void Hyperparameters::choose(std::string_view field, const std::string& word) {
  set(field, field_named(algorithm, field).position_of(word));
}

void validate(const Hyperparameters& values) {
  require_non_negative("lr", values.lr);
  require_non_negative("weight_decay", values.weight_decay);
  const RuleSpec& rule = rule_of(values);
  for (const FieldSpec& field : rule.fields) {
    const double value = field.of(values);
    require_in_range(field, value);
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
