#include "lib/subject/training_baselines.h"

#include <algorithm>
#include <cmath>

#include "lib/reference/fp8.h"
#include "lib/reference/norm.h"
#include "lib/reference/rounding.h"
#include "lib/workload/networks.h"

namespace optbench::subject {

TrainingBaselines::TrainingBaselines(const RunLayout& layout, const std::string& model,
                                     const Fp8Recipe& recipe, const workload::Weights& weights)
    : layout_(layout),
      network_(workload::make_network(model, {}, layout.seed)),
      states_(layout.tensors.size()) {
  const auto first_parameters = [&](size_t index, std::span<float> values) {
    const TensorRecord& tensor = layout.tensors[index];
    weights.fill(index, 0, values);
    reference::round_nearest(tensor.storage.model_dtype(), values);
    Storage all_fp32;
    for (const Slot slot : kSlots) {
      if (slot != Slot::master && tensor.storage.has(slot)) all_fp32.slots[slot].emplace();
    }
    states_[index].start(all_fp32, values, 0);
    if (tensor.storage.has_fp8_param())
      reference::Fp8Quantiser(recipe, reference::Operand::weight, as_matrix(tensor.shape))
          .cast(values);
  };
  first_fp32_state_loss_ =
      workload::make_network(model, recipe, layout.seed)->prepare(1, first_parameters).value();
}

OtherLosses TrainingBaselines::advance(const StepHeader& header,
                                       const std::vector<bool>& withheld) {
  const auto read = [&](size_t tensor, std::span<float> values) {
    std::copy_n(states_[tensor][Slot::param].begin(), values.size(), values.begin());
  };
  OtherLosses losses{network_->prepare(header.iteration, read).value(), std::nullopt};
  if (header.iteration == 1) losses.fp32_state = first_fp32_state_loss_;

  std::vector<std::vector<float>> gradients(states_.size());
  reference::SumOfSquares squares;
  for (size_t tensor = 0; tensor < states_.size(); ++tensor) {
    if (header.steps[tensor] == 0) continue;
    gradients[tensor].resize(static_cast<size_t>(layout_.tensors[tensor].length));
    if (!withheld[tensor]) network_->fill(header.iteration, tensor, 0, gradients[tensor]);
    squares.add(gradients[tensor]);
  }
  // It sits out a dynamic scale's overflows, but not steps that a narrow gradient lost.
  const float norm = reference::gradient_norm(squares, 1);
  if (!std::isfinite(norm) || (header.skipped && header.dynamic_scale)) return losses;
  for (size_t tensor = 0; tensor < states_.size(); ++tensor) {
    if (header.steps[tensor] == 0) continue;
    reference::Update update = header.update(layout_.tensors[tensor], tensor);
    update.gradient_scale = reference::gradient_scale(norm, header.max_norm, 1);
    states_[tensor].advance(update, gradients[tensor]);
  }
  return losses;
}

}  // namespace optbench::subject
