#include "lib/import/recorded_formats.h"

#include <algorithm>

namespace optbench::importer {
namespace {

using subject::SavedArray;
using subject::SavedTensor;
using suite::AxisValues;

std::string dtype_word(const SlotFormat& format) {
  return format.dtype == DType::codebook ? "8bit" : std::string(format.name());
}

}  // namespace

Storage saved_storage(const SavedTensor& tensor, const SavedTensor* holder, Algorithm rule) {
  Storage storage;
  storage.algorithm = rule;
  for (const SavedTensor* source : {holder, &tensor}) {
    if (source == nullptr) continue;
    for (const SavedArray& array : source->arrays) {
      if (array.slot) storage.slots[*array.slot] = array.format;
    }
  }
  if (storage.has(Slot::param)) return storage;
  // A master implies a 16-bit parameter, and PyTorch keeps moments in their parameter's dtype.
  const bool is_narrow =
      storage.has(Slot::master) || std::ranges::any_of(tensor.arrays, [](const auto& array) {
        return array.format.dtype == DType::bf16;
      });
  storage.slots[Slot::param] = SlotFormat{.dtype = is_narrow ? DType::bf16 : DType::fp32};
  return storage;
}

AxisValues formats_of(const Storage& storage) {
  AxisValues values{{"params_dtype", std::string(traits(storage.model_dtype()).name)}};
  if (storage.has(Slot::master) && storage.model_dtype() != DType::fp32) {
    values["main_params_dtype"] = dtype_word(storage.format(Slot::master));
  } else if (storage.model_dtype() != DType::fp32 && storage.has_known_rule()) {
    values["main_params_dtype"] = storage.has(Slot::compensated_weight) ? "kahan" : "none";
  }
  for (const auto& [order, axis] : {std::pair{1, "exp_avg_dtype"}, {2, "exp_avg_sq_dtype"}}) {
    const std::optional<Slot> slot = storage.average(order);
    if (!slot || storage.is_factored(*slot)) continue;
    values[axis] = dtype_word(storage.format(*slot));
    if (const int block = storage.format(*slot).block; block != kPerTensor)
      values["state_block"] = std::to_string(block);
  }
  const auto is_stochastic = [](const std::optional<SlotFormat>& format) {
    return format && format->rounding == Rounding::stochastic;
  };
  if (std::ranges::any_of(storage.slots.items, is_stochastic)) values["rounding"] = "stochastic";
  if (storage.has_fp8_param() || values.at("params_dtype") == "fp8") {
    values["params_dtype"] = "bf16";
    values.insert({{"fp8_param_gather", "true"}, {"fp8_recipe", "tensorwise"}});
  }
  // A job may keep a format that optbench has no word for.
  std::erase_if(values, [](const auto& entry) {
    return std::ranges::count(suite::find_axis(entry.first)->domain.choices, entry.second) == 0;
  });
  return values;
}

}  // namespace optbench::importer
