#include "lib/verify/lost_updates.h"

#include <fmt/format.h>

namespace optbench::verify {

bool rounds_updates_away(const subject::TensorRecord& tensor) {
  const SlotFormat& weight = tensor.storage.format(tensor.storage.accumulator());
  return !weight.lossless() && weight.rounding == Rounding::nearest;
}

void LostUpdates::add(const subject::TensorRecord& tensor, int64_t iteration, UpdateSizes sizes) {
  Tensor& sum = tensors_[tensor.name];
  sum.elements = static_cast<double>(element_count(tensor.logical_shape()));
  sum.sizes.all += sizes.all;
  if (!rounds_updates_away(tensor)) return;
  sum.sizes.lost += sizes.lost;
  dtype_ = tensor.storage.format(tensor.storage.weight()).dtype;
  first_step_ = std::min(first_step_, iteration);
}

void LostUpdates::judge(JobFaults& faults) const {
  // Each tensor counts by its size, so that a small head with a large lr cannot hide the rest.
  double lost = 0;
  double elements = 0;
  for (const auto& [name, tensor] : tensors_) {
    const UpdateSizes& sizes = tensor.sizes;
    if (sizes.all == 0) continue;
    lost += tensor.elements * sizes.lost / sizes.all;
    elements += tensor.elements;
  }
  if (!(2 * lost > elements)) return;
  const double share = lost / elements;
  for (const auto& [name, tensor] : tensors_) {
    const UpdateSizes& sizes = tensor.sizes;
    if (!(2 * sizes.lost > sizes.all)) continue;
    faults.add(
        {"movement",
         Allowable::lost_updates,
         fmt::format("{:.0f}% of the update is lost", 100 * share),
         fmt::format("{} is {} with no fp32 master, and an update below half its spacing rounds "
                     "away",
                     name, traits(dtype_).name),
         {first_step_, 0, name, kWholeTensor, "the lost share", 0, sizes.lost / sizes.all}});
  }
}

}  // namespace optbench::verify
