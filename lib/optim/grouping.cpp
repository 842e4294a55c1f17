#include "lib/optim/grouping.h"

#include <fmt/format.h>

#include <algorithm>
#include <map>
#include <tuple>

#include "lib/core/text.h"

namespace optbench::optim {
namespace {

bool is_decayed(const Parameter& parameter, const GroupingRules& rules) {
  if (rules.no_weight_decay_cond)
    return !rules.no_weight_decay_cond(parameter.name, parameter.shape);
  switch (rules.decay_policy) {
    case DecayPolicy::all:
      return true;
    case DecayPolicy::matrices:
      return parameter.shape.size() >= 2;
    case DecayPolicy::names:
      return std::none_of(
          rules.no_decay_names.begin(), rules.no_decay_names.end(),
          [&](const std::string& part) { return parameter.name.find(part) != std::string::npos; });
    default:
      return parameter.shape.size() != 1 && !parameter.name.ends_with(".bias");
  }
}

}  // namespace

Grouping group_parameters(std::vector<Parameter> parameters, const ParamGroup& base,
                          const GroupingRules& rules) {
  Grouping result;
  std::map<std::tuple<double, double, double, double, DType, std::string>, size_t> groups;
  std::vector<bool> overrode(rules.lr_overrides.size());
  bool decoupled = false;
  for (uint32_t position = 0; position < parameters.size(); ++position) {
    Parameter& parameter = parameters[position];
    if (parameter.frozen) continue;
    ParamGroup group = base;
    if (!is_decayed(parameter, rules)) group.wd_mult = 0;
    if (rules.scale_lr_cond && rules.scale_lr_cond(parameter.name, parameter.shape))
      group.lr_mult *= rules.lr_mult;
    const auto rule = std::find_if(
        rules.lr_overrides.begin(), rules.lr_overrides.end(),
        [&](const LrOverride& candidate) { return candidate.pattern.matches(parameter.name); });
    if (rule != rules.lr_overrides.end()) {
      group.values.lr = rule->lr;
      overrode[static_cast<size_t>(rule - rules.lr_overrides.begin())] = true;
    } else if (rules.decoupled_lr && parameter.is_embedding_or_output) {
      group.values.lr = *rules.decoupled_lr;
      group.min_lr = rules.decoupled_min_lr.value_or(base.min_lr);
      decoupled = true;
    }
    validate(group);
    const bool split = rules.split_by_dtype_and_mesh;
    const auto [place, is_new] = groups.emplace(
        std::tuple(group.values.lr, group.min_lr, group.lr_mult, group.wd_mult,
                   split ? parameter.dtype : DType::fp32, split ? parameter.mesh : ""),
        groups.size());
    if (is_new) result.groups.push_back(group);
    parameter.group = place->second;
    parameter.id = parameter.id.value_or(position);
    result.parameters.push_back(std::move(parameter));
  }
  for (size_t rule = 0; rule < overrode.size(); ++rule) {
    if (overrode[rule]) continue;
    result.warnings.push_back(
        fmt::format("lr override {} matches no trainable tensor that an earlier one left",
                    quote(rules.lr_overrides[rule].pattern.text())));
  }
  if (rules.decoupled_lr && !decoupled)
    result.warnings.emplace_back("the decoupled lr applies to no embedding or output weight");
  return result;
}

}  // namespace optbench::optim
