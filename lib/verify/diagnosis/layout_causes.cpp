// Failures of a kernel that ignores strides.
#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <numeric>

#include "lib/verify/diagnosis/known_causes.h"

namespace optbench::verify {
namespace {

// The logical indices, in the order of their addresses.
std::vector<size_t> memory_order(const Shape& shape, const Shape& strides) {
  std::vector<double> addresses(static_cast<size_t>(element_count(shape)));
  for (size_t index = 0; index < addresses.size(); ++index) {
    auto rest = static_cast<int64_t>(index);
    for (size_t axis = shape.size(); axis-- > 0; rest /= shape[axis])
      addresses[index] +=
          static_cast<double>(rest % shape[axis]) * static_cast<double>(strides[axis]);
  }
  std::vector<size_t> order(addresses.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, {}, [&](size_t index) { return addresses[index]; });
  return order;
}

Specimen in_memory_order(Specimen specimen, const std::vector<size_t>& order, bool weight,
                         bool grad, bool moments) {
  const auto reorder = [&](std::vector<float>& values) {
    const std::vector<float> logical = values;
    for (size_t i = 0; i < logical.size(); ++i) values[i] = logical[order[i]];
  };
  if (grad) reorder(specimen.grad);
  for (const Slot slot : kSlots) {
    if (!(is_weight(slot) ? weight : moments)) continue;
    reorder(specimen.before[slot]);
    reorder(specimen.after[slot]);
  }
  return specimen;
}

}  // namespace

std::string mixed_layouts(const Specimen& specimen, double limit) {
  const Shape& shape = specimen.tensor.shape;
  if (!specimen.is_whole || shape.size() < 2) return "";
  std::vector<std::pair<std::string, Shape>> layouts{{"transposed", {}}};
  for (size_t axis = 0; axis < shape.size(); ++axis)
    layouts[0].second.push_back(axis == 0 ? 1 : layouts[0].second.back() * shape[axis - 1]);
  if (shape.size() == 4)
    layouts.push_back(
        {"channels-last", {shape[1] * shape[2] * shape[3], 1, shape[1] * shape[3], shape[1]}});
  if (specimen.tensor.strides.size() == shape.size())
    layouts.emplace_back(fmt::format("strided as ({})", fmt::join(specimen.tensor.strides, ", ")),
                         specimen.tensor.strides);
  constexpr std::array kParts{"weight",  "gradient",           "weight and gradient",
                              "moments", "weight and moments", "gradient and moments"};
  for (const auto& [name, strides] : layouts) {
    const std::vector<size_t> order = memory_order(shape, strides);
    for (size_t mask = 1; mask <= kParts.size(); ++mask) {
      const Specimen moved =
          in_memory_order(specimen, order, (mask & 1) != 0, (mask & 2) != 0, (mask & 4) != 0);
      if (worst_ratio(
              {&moved}, [](Guess&) {}, limit) > limit)
        continue;
      return fmt::format(
          "the kernel ignores strides: it pairs the {} {} of {} with the contiguous {} by address",
          name, kParts.at(mask - 1), specimen.tensor.name, kParts.at(kParts.size() - mask));
    }
  }
  return "";
}

std::string layout_hint(const subject::TensorRecord& tensor) {
  int64_t dense = 1;
  for (size_t axis = tensor.strides.size() == tensor.shape.size() ? tensor.shape.size() : 0;
       axis-- > 0; dense *= tensor.shape[axis]) {
    if (tensor.shape[axis] > 1 && tensor.strides[axis] != dense)
      return fmt::format("; note that {} is not contiguous: its strides are ({})", tensor.name,
                         fmt::join(tensor.strides, ", "));
  }
  return "";
}

}  // namespace optbench::verify
