#include "lib/step/variants.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>

#include "lib/core/errors.h"
#include "lib/core/io/built_in_specs.h"
#include "lib/core/text.h"

namespace optbench::subject {
namespace {

// In the order of their names in tools/python/optbench/variants.json.
constexpr std::array kVariants{&Variants::tensorflow_eps, &Variants::unscaled_decay,
                               &Variants::no_bias_correction, &Variants::ties_away};

}  // namespace

void Variants::declare(const std::string& name) {
  const std::vector<std::string> names = variant_names();
  const auto found = std::ranges::find(names, lowercase(name));
  if (found == names.end())
    throw InputError(fmt::format("unknown variant {}; {}", quote(name), suggest(name, names)));
  this->*kVariants.at(static_cast<size_t>(found - names.begin())) = true;
}

reference::Update Variants::applied_to(reference::Update update) const {
  Hyperparameters& values = update.values;
  const RuleSpec& rule = rule_of(values);
  if (no_bias_correction) values.bias_correction = false;
  if (tensorflow_eps && rule.value_of("bias_correction", values) != 0) {
    values.eps /= std::sqrt(1 - reference::integer_power(values.beta2, update.t));
    update.eps_is_corrected = true;
  }
  if (unscaled_decay && rule.is_decoupled(values)) {
    // Such a decay acts even at an lr of 0. An lr that is zero in fp32 keeps the product with it.
    values.lr = std::max(values.lr, 0x1p-200);
    values.weight_decay /= values.lr;
  }
  return update;
}

void Variants::apply_to(Storage& storage) const {
  std::optional<SlotFormat>& master = storage.slots[Slot::master];
  if (ties_away && master && master->lossless() && storage.format(Slot::param).dtype != DType::fp32)
    master->split = true;
}

std::vector<std::string> Variants::declared() const {
  std::vector<std::string> names;
  for (size_t index = 0; index < kVariants.size(); ++index) {
    if (this->*kVariants.at(index)) names.push_back(variant_names().at(index));
  }
  return names;
}

Variants variants_named(const std::vector<std::string>& lists) {
  Variants variants;
  for (const std::string& list : lists) {
    for (const std::string& name : split(list, ',')) variants.declare(name);
  }
  return variants;
}

std::vector<std::string> variant_names() {
  return built_in_specs().at("variants").get<std::vector<std::string>>();
}

}  // namespace optbench::subject
