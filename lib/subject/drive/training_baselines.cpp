#include "lib/subject/drive/training_baselines.h"

#include <algorithm>
#include <cmath>

#include "lib/reference/fp8.h"
#include "lib/reference/norm.h"
#include "lib/reference/rounding.h"
#include "lib/workload/gradient_tree.h"

namespace optbench::subject {

TrainingBaselines::TrainingBaselines(const RunLayout& layout, const std::string& model,
                                     const workload::NetworkOptions& options,
                                     const workload::Weights& weights)
    : layout_(layout),
      network_(workload::make_network(
          model, {.seed = options.seed, .batching = {1, options.batching.per_token}})),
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
      reference::Fp8Quantiser(options.recipe, reference::Operand::weight, as_matrix(tensor.shape))
          .cast(values);
  };
  // A recipe's scales depend on how the operands are cut, so only without one may the cuts differ.
  const std::unique_ptr<workload::GradientSource> quantised =
      workload::make_network(model, options);
  first_fp32_state_loss_ = (options.recipe.scaling == Fp8Scaling::none ? network_ : quantised)
                               ->prepare(1, first_parameters)
                               .value();
}

OtherLosses TrainingBaselines::advance(const StepHeader& header, const RunSettings& recipe) {
  const auto read = [&](size_t tensor, std::span<float> values) {
    std::copy_n(states_[tensor][Slot::param].begin(), values.size(), values.begin());
  };
  OtherLosses losses{network_->prepare(header.iteration, read).value(), std::nullopt};
  if (header.iteration == 1) losses.fp32_state = first_fp32_state_loss_;

  std::vector<std::vector<float>> gradients(states_.size());
  reference::SumOfSquares squares;
  workload::GradientTree tree(*network_);
  for (size_t tensor = 0; tensor < states_.size(); ++tensor) {
    if (header.steps[tensor] == 0) continue;
    gradients[tensor].resize(static_cast<size_t>(element_count(layout_.tensors[tensor].shape)));
    if (!recipe.withholds(header.iteration, tensor)) {
      tree.sum_all({header.iteration, tensor, {}, gradients[tensor].size()});
      std::copy(tree.stored().begin(), tree.stored().end(), gradients[tensor].begin());
    }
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
