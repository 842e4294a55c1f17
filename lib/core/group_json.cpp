#include "lib/core/group_json.h"

#include <fmt/format.h>

#include <algorithm>

#include "lib/core/errors.h"

namespace optbench {
namespace {

double field_in(const Json& group, const RuleSpec& rule, const FieldSpec& field) {
  if (!field.is_required && group.value(field.key, Json()).is_null()) return field.fallback;
  if (field.range == FieldSpec::Range::flag) return flag_at(group, field.key) ? 1 : 0;
  if (field.range == FieldSpec::Range::choice)
    return field.position_of(scalar_text(group.value(field.key, Json())));
  if (!field.index) return number_at(group, field.key);
  const Json list = group.value(field.key, Json());
  const auto length = std::ranges::count(rule.fields, field.key, &FieldSpec::key);
  if (!list.is_array() || std::ssize(list) != length)
    throw InputError(
        fmt::format("key '{}' must be {} numbers, not {}", field.key, length, excerpt(list)));
  return number_at({{field.key, list[*field.index]}}, field.key);
}

}  // namespace

Json to_json(const Hyperparameters& values) {
  Json group{{"optimizer", name_of(values.algorithm)},
             {"lr", values.lr},
             {"weight_decay", values.weight_decay},
             {"maximize", values.maximize}};
  for (const FieldSpec& field : rule_of(values).fields) {
    const double value = field.of(values);
    Json& entry = field.index ? group[field.key][*field.index] : group[field.key];
    entry = value;
    if (field.range == FieldSpec::Range::flag) entry = value != 0;
    if (field.range == FieldSpec::Range::count) entry = static_cast<int64_t>(value);
    if (field.range == FieldSpec::Range::choice) entry = field.text_of(value);
  }
  return group;
}

Hyperparameters hyperparameters_from(const Json& group, Algorithm algorithm) {
  Hyperparameters values{.algorithm =
                             algorithm_named(group.value("optimizer", name_of(algorithm)))};
  values.lr = number_at(group, "lr");
  values.weight_decay = number_at(group, "weight_decay");
  values.maximize = flag_at(group, "maximize", false);
  const RuleSpec& rule = rule_of(values);
  for (const FieldSpec& field : rule.fields) field.set(values, field_in(group, rule, field));
  validate(values);
  return values;
}

}  // namespace optbench
