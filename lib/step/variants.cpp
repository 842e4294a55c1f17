#include "lib/step/variants.h"

#include <fmt/format.h>

#include <array>
#include <string_view>

#include "lib/core/errors.h"
#include "lib/core/text.h"

namespace optbench::subject {
namespace {

constexpr std::array<std::pair<std::string_view, bool Variants::*>, 4> kVariants{
    {{"tensorflow-eps", &Variants::tensorflow_eps},
     {"unscaled-decay", &Variants::unscaled_decay},
     {"no-bias-correction", &Variants::no_bias_correction},
     {"ties-away", &Variants::ties_away}}};

}  // namespace

void Variants::declare(const std::string& name) {
  for (const auto& [known, flag] : kVariants) {
    if (lowercase(name) != known) continue;
    this->*flag = true;
    return;
  }
  throw InputError(
      fmt::format("unknown variant {}; {}", quote(name), suggest(name, variant_names())));
}

reference::Update Variants::applied_to(reference::Update update) const {
  Hyperparameters& values = update.values;
  if (values.algorithm != Algorithm::adam) return update;
  if (no_bias_correction) values.bias_correction = false;
  if (tensorflow_eps && values.bias_correction) {
    values.eps /= std::sqrt(1 - reference::integer_power(values.beta2, update.t));
    update.eps_is_corrected = true;
  }
  if (unscaled_decay && values.decoupled_weight_decay && values.lr > 0)
    values.weight_decay /= values.lr;
  return update;
}

void Variants::apply_to(Storage& storage) const {
  std::optional<SlotFormat>& master = storage.slots[Slot::master];
  if (ties_away && master && master->lossless() && storage.format(Slot::param).dtype != DType::fp32)
    master->split = true;
}

std::vector<std::string> Variants::declared() const {
  std::vector<std::string> names;
  for (const auto& [name, flag] : kVariants) {
    if (this->*flag) names.emplace_back(name);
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

std::vector<std::string> variant_names() { return Variants{true, true, true, true}.declared(); }

}  // namespace optbench::subject
