#include "lib/verify/diagnosis/known_causes.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>

#include "lib/reference/rounding.h"
#include "lib/verify/diagnosis/implementations.h"
#include "lib/verify/mismatches.h"

namespace optbench::verify {
namespace {

using CauseList = std::vector<KnownCause>;

void add_scaling_causes(const Specimen& specimen, CauseList& causes) {
  const double loss_scale = specimen.loss_scale;
  const double scale = specimen.update.gradient_scale;
  if (loss_scale != 1) {
    causes.push_back(
        {"the loss scale is divided out twice", [=](Guess& g) { g.scale /= loss_scale; }});
    causes.push_back(
        {"the loss scale is not divided out", [=](Guess& g) { g.scale *= loss_scale; }});
  }
  if (scale != 1) {
    causes.push_back(
        {fmt::format("the gradient is not clipped: its factor of {:.4g} is not applied",
                     scale * loss_scale),
         [=](Guess& g) { g.scale = 1 / loss_scale; }});
    causes.push_back(
        {"the gradient is neither unscaled nor clipped", [](Guess& g) { g.scale = 1; }});
    causes.push_back({fmt::format("the gradient's factor of {:.4g} is applied twice", scale),
                      [](Guess& g) { g.scale *= g.scale; }});
  }
  causes.push_back({"the gradient has the wrong sign, as if maximize were the opposite",
                    [](Guess& g) { g.values().maximize = !g.values().maximize; }});
}

double narrowed(double value, DType dtype, bool truncates) {
  const float nearest = reference::nearest(dtype, static_cast<float>(value));
  if (!truncates || nearest <= value) return nearest;
  const double spacing =
      std::ldexp(std::max(reference::binade(value), std::ldexp(1.0, traits(dtype).min_exponent)),
                 -traits(dtype).mantissa_bits);
  return std::floor(value / spacing) * spacing;
}

void add_narrow_settings(const Hyperparameters& h, const std::vector<FieldSpec>& fields,
                         DType dtype, bool truncates, CauseList& causes) {
  std::vector<std::string> parts;
  for (const FieldSpec& field : fields) {
    const double value = narrowed(field.of(h), dtype, truncates);
    if (value != field.of(h))
      parts.push_back(
          fmt::format("{} is {:.5g}, its {} rounding", field.name, value, traits(dtype).name));
  }
  if (parts.empty()) return;
  for (const bool keeps_correction : {false, true}) {
    causes.push_back(
        {fmt::format("{}{}", fmt::join(parts, "; "), truncates ? " (toward zero)" : ""),
         [=](Guess& g) {
           if (keeps_correction) g.fix_correction();
           for (const FieldSpec& field : fields)
             field.set(g.values(), narrowed(field.of(g.values()), dtype, truncates));
         }});
  }
}

void add_narrow_settings(const Hyperparameters& h, CauseList& causes) {
  // The last beta goes first, since it is usually the nearest to 1 and so the most sensitive.
  std::vector<FieldSpec> all = numeric_settings(h.algorithm);
  std::ranges::reverse(all);
  const auto others = std::stable_partition(all.begin(), all.end(), [](const FieldSpec& field) {
    return field.range == FieldSpec::Range::fraction;
  });
  std::vector<std::vector<FieldSpec>> sets;
  sets.reserve(all.size() + 2);
  for (const FieldSpec& field : all) sets.push_back({field});
  sets.emplace_back(all.begin(), others);
  sets.push_back(all);
  for (const std::vector<FieldSpec>& fields : sets) {
    for (const DType dtype : {DType::bf16, DType::fp16}) {
      for (const bool truncates : {false, true})
        add_narrow_settings(h, fields, dtype, truncates, causes);
    }
  }
}

void add_narrow_storage(const Specimen& specimen, DType dtype, CauseList& causes) {
  const Storage& storage = specimen.tensor.storage;
  std::vector<Slot> slots;
  std::vector<std::string_view> names;
  bool all_narrow = true;
  for (const Slot slot : kSlots) {
    if (!storage.has(slot) || (slot == Slot::param && storage.weight() != slot)) continue;
    const bool is_narrow = is_rounding_of(dtype, specimen.after[slot], specimen.after[slot]);
    all_narrow = all_narrow && is_narrow;
    if (!is_narrow || !storage.format(slot).lossless()) continue;
    slots.push_back(slot);
    names.push_back(name_of(slot));
  }
  const std::string_view name = traits(dtype).name;
  for (const bool uses_stored : {false, true}) {
    if (slots.empty()) break;
    causes.push_back(
        {fmt::format("{} {} rounded to {}, although stored in fp32", fmt::join(names, " and "),
                     names.size() == 1 ? "is" : "are", name),
         [=](Guess& g) {
           for (const Slot slot : slots) g.storage.slots[slot] = SlotFormat{.dtype = dtype};
           g.uses_stored_moments = uses_stored;
         }});
  }
  if (all_narrow)
    causes.push_back(
        {fmt::format("the errors are those of rounding every operation to {0}; if that "
                     "is meant, give optbench.describe math='{0}'",
                     name),
         [dtype](Guess& g) { g.arithmetic.math = dtype; }});
}

}  // namespace

KnownCause undeclared_variant(const std::string& words, const std::string& variant) {
  subject::Variants variants;
  variants.declare(variant);
  return {fmt::format("{}; if that is meant, declare --variant {}", words, variant),
          [variants](Guess& g) { g.update = variants.applied_to(g.update); }};
}

std::vector<KnownCause> formula_causes(const Specimen& specimen) {
  const Hyperparameters& h = specimen.update.values;
  CauseList causes{{"weight decay is not applied", [](Guess& g) { g.values().weight_decay = 0; }}};
  std::ranges::move(implementations_of(h.algorithm).mistakes(h), std::back_inserter(causes));
  causes.push_back(
      {"the update is added to the weight, not subtracted", [](Guess& g) { g.update_sign = -1; }});
  causes.push_back({"the moments are updated, but only the decay reaches the weight" +
                        layout_hint(specimen.tensor),
                    [](Guess& g) { g.update_sign = 0; }});
  causes.push_back(
      {"the lr has the wrong sign", [](Guess& g) { g.update_sign = g.decay_sign = -1; }});
  causes.push_back({"decay has the wrong sign", [](Guess& g) { g.decay_sign = -1; }});
  causes.push_back({"decay is taken from the parameter, not from its master",
                    [](Guess& g) { g.decays_parameter = true; }});
  add_scaling_causes(specimen, causes);
  add_narrow_settings(h, causes);
  causes.push_back({"the update uses the moments of the step before",
                    [](Guess& g) { g.uses_old_moments = true; }});
  causes.push_back({"the update uses the moments after they are rounded for storage",
                    [](Guess& g) { g.uses_stored_moments = true; }});
  for (const DType dtype : {DType::bf16, DType::fp16})
    causes.push_back({fmt::format("the gradient is first rounded to {}", traits(dtype).name),
                      [dtype](Guess& g) { g.grad_rounding = dtype; }});
  return causes;
}

std::vector<KnownCause> precision_causes(const Specimen& specimen) {
  const auto allow_either_neighbour = [](Guess& g) {
    for (std::optional<SlotFormat>& format : g.storage.slots.items) {
      if (format) format->rounding = Rounding::stochastic;
    }
  };
  CauseList causes{
      {"values are truncated when they are stored, not rounded to nearest",
       [=](Guess& g) {
         allow_either_neighbour(g);
         g.truncates = true;
       }},
      {"stored values are within one spacing, but not the nearest; if they are rounded "
       "stochastically, declare that",
       allow_either_neighbour}};
  for (const DType dtype : {DType::bf16, DType::fp16}) add_narrow_storage(specimen, dtype, causes);
  return causes;
}

}  // namespace optbench::verify
