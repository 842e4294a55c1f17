#include "lib/core/rule_spec.h"

#include <fmt/format.h>

#include <algorithm>
#include <stdexcept>

#include "lib/core/errors.h"
#include "lib/core/io/built_in_specs.h"
#include "lib/core/text.h"

namespace optbench {
namespace {

// The fields that have a member of their name. `others` counts those of the rule that have none.
decltype(FieldSpec::place) place_of(const std::string& name, size_t& others) {
  using H = Hyperparameters;
  static const std::map<std::string, decltype(FieldSpec::place)> members{
      {"beta1", &H::beta1},       {"beta2", &H::beta2},
      {"eps", &H::eps},           {"decoupled_weight_decay", &H::decoupled_weight_decay},
      {"amsgrad", &H::amsgrad},   {"bias_correction", &H::bias_correction},
      {"momentum", &H::momentum}, {"dampening", &H::dampening},
      {"nesterov", &H::nesterov}};
  if (members.contains(name)) return members.at(name);
  if (others == H{}.others.size()) throw std::length_error("Hyperparameters::others is too short");
  return others++;
}

FieldSpec field_from(const Json& entry, size_t& others) {
  using Range = FieldSpec::Range;
  static const std::map<std::string, Range> ranges{
      {"flag", Range::flag}, {"fraction", Range::fraction}, {"non_negative", Range::non_negative},
      {"real", Range::real}, {"count", Range::count},       {"choice", Range::choice}};
  const std::string name = entry.at("name");
  const Range range = ranges.at(entry.value("range", "flag"));
  FieldSpec field{
      .name = name,
      .key = entry.value("key", name),
      .index = entry.contains("index") ? std::optional(entry["index"].get<size_t>()) : std::nullopt,
      .range = range,
      .choices = entry.value("choices", std::vector<std::string>()),
      .is_required = entry.value("required", false),
      .needs = entry.value("needs", ""),
      .excludes = entry.value("excludes", ""),
      .hardest = entry.value("hardest", ""),
      .axis = entry.value("axis", name),
      .aliases = entry.value("aliases", std::vector<std::string>()),
      .label = entry.value("label", name),
      .help = entry.at("help"),
      .place = place_of(name, others)};
  const auto value_of = [&](const Json& value) {
    if (range == Range::choice) return field.position_of(value);
    return value.is_boolean() ? (value == true ? 1 : 0) : value.get<double>();
  };
  field.fallback = value_of(entry.at("default"));
  for (const auto& [where, value] : entry.value("defaults_in", Json::object_t()))
    field.defaults_in[where] = value_of(value);
  return field;
}

SlotSpec slot_from(const Json& entry) {
  using Span = SlotSpec::Span;
  static const std::map<std::string, Span> spans{
      {"weight", Span::weight}, {"rows", Span::rows}, {"columns", Span::columns}};
  return {slot_named(entry.at("name")),
          entry.at("order"),
          entry.value("beta", ""),
          entry.value("kept_if", ""),
          spans.at(entry.value("span", "weight")),
          entry.value("in_vectors", true),
          entry.value("only_fp32", false),
          entry.value("debiased", false)};
}

RuleSpec rule_from(std::string name) {
  static const std::map<std::string, Reach> reaches{
      {"element", Reach::element}, {"tensor", Reach::tensor}, {"matrix", Reach::matrix}};
  const Json& spec = built_in_specs().at(name);
  RuleSpec rule;
  rule.name = std::move(name);
  rule.title = spec.at("title");
  rule.spellings = spec.value("spellings", rule.spellings);
  if (const Json& decay = spec.at("decoupled_decay"); decay.is_string()) {
    rule.decoupled_decay = decay.get<std::string>();
  } else {
    rule.decoupled_decay = decay.get<bool>();
  }
  rule.reach = reaches.at(spec.value("reach", "element"));
  rule.uses_count = spec.value("uses_count", false);
  rule.steps_by_lr = spec.value("steps_by_lr", false);
  size_t others = 0;
  for (const Json& entry : spec.at("fields")) rule.fields.push_back(field_from(entry, others));
  for (const Json& entry : spec.at("slots")) rule.slots.push_back(slot_from(entry));
  return rule;
}

}  // namespace

double FieldSpec::of(const Hyperparameters& values) const {
  if (place.index() == 0) return values.*std::get<0>(place);
  if (place.index() == 1) return values.*std::get<1>(place) ? 1 : 0;
  return values.others.at(std::get<2>(place));
}

void FieldSpec::set(Hyperparameters& values, double value) const {
  if (place.index() == 0) values.*std::get<0>(place) = value;
  if (place.index() == 1) values.*std::get<1>(place) = value != 0;
  if (place.index() == 2) values.others.at(std::get<2>(place)) = value;
}

double FieldSpec::position_of(const std::string& word) const {
  const auto found = std::ranges::find(choices, word);
  if (found == choices.end())
    throw InputError(fmt::format("unknown {} {}; {}", name, quote(word), suggest(word, choices)));
  return static_cast<double>(found - choices.begin());
}

std::string FieldSpec::text_of(double value) const {
  if (range == Range::choice) return choices.at(static_cast<size_t>(value));
  return range == Range::flag ? fmt::format("{}", value != 0) : fmt::format("{}", value);
}

Shape SlotSpec::shape_for(Shape weight) const {
  if (span != Span::weight && weight.size() >= 2)
    weight[weight.size() - (span == Span::rows ? 1 : 2)] = 1;
  return weight;
}

int64_t SlotSpec::index_for(const Shape& weight, int64_t element) const {
  if (span == Span::weight || weight.size() < 2) return element;
  const int64_t columns = weight.back();
  const int64_t row = element / columns;
  return span == Span::rows ? row : row / weight[weight.size() - 2] * columns + element % columns;
}

const FieldSpec* RuleSpec::field(std::string_view field_name) const {
  const auto found = std::ranges::find(fields, field_name, &FieldSpec::name);
  return found == fields.end() ? nullptr : &*found;
}

double RuleSpec::value_of(std::string_view field_name, const Hyperparameters& values) const {
  const FieldSpec* found = field(field_name);
  return found == nullptr ? 0 : found->of(values);
}

bool RuleSpec::is_decoupled(const Hyperparameters& values) const {
  const std::string* flag = std::get_if<std::string>(&decoupled_decay);
  return flag == nullptr ? std::get<bool>(decoupled_decay) : value_of(*flag, values) != 0;
}

bool RuleSpec::keeps(const SlotSpec& moment, const Hyperparameters& values) const {
  return moment.kept_if.empty() || value_of(moment.kept_if, values) != 0;
}

const SlotSpec* RuleSpec::average(int order) const {
  const auto found = std::ranges::find_if(
      slots, [&](const SlotSpec& moment) { return moment.order == order && !moment.beta.empty(); });
  return found == slots.end() ? nullptr : &*found;
}

size_t RuleSpec::position_of(Slot moment) const {
  size_t position = 0;
  while (slots.at(position).slot != moment) ++position;
  return position;
}

const RuleSpec& rule_of(Algorithm algorithm) {
#define OPTBENCH_SPEC(name) rule_from(#name),
  static const std::array rules{OPTBENCH_RULES(OPTBENCH_SPEC)};
#undef OPTBENCH_SPEC
  return rules.at(static_cast<size_t>(algorithm));
}

bool has_kernel(Algorithm algorithm) {
  return std::ranges::count(kAlgorithmsWithKernels, algorithm) > 0;
}

Algorithm algorithm_named(const std::string& name) {
  std::vector<std::string> names;
  for (const Algorithm algorithm : kAlgorithms) {
    if (names.emplace_back(name_of(algorithm)) == lowercase(name)) return algorithm;
  }
  throw InputError(fmt::format("unknown optimizer {}; {}", quote(name), suggest(name, names)));
}

Hyperparameters defaults_of(Algorithm algorithm) {
  Hyperparameters values{.algorithm = algorithm};
  for (const FieldSpec& field : rule_of(algorithm).fields) field.set(values, field.fallback);
  return values;
}

bool keep_the_same_state(const Hyperparameters& a, const Hyperparameters& b) {
  const RuleSpec& rule = rule_of(a);
  return a.algorithm == b.algorithm && std::ranges::all_of(rule.slots, [&](const SlotSpec& moment) {
           return rule.keeps(moment, a) == rule.keeps(moment, b);
         });
}

}  // namespace optbench
