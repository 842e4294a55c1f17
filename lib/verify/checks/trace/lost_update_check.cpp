#include "lib/verify/checks/trace/job_checks.h"

#include <fmt/format.h>

#include <cmath>

#include "lib/verify/bounds/step_bound.h"

namespace optbench::verify {
namespace {

// Sums of the magnitudes of exact updates.
struct UpdateSizes {
  double all = 0;
  double lost = 0;      // of weights that stayed as they were
  double elements = 0;  // of the tensor
};

bool rounds_updates_away(const subject::TensorRecord& tensor) {
  const SlotFormat& weight = tensor.storage.format(tensor.storage.accumulator());
  return !weight.lossless() && weight.rounding == Rounding::nearest;
}

class LostUpdateCheck final : public JobCheck {
 public:
  using JobCheck::JobCheck;

  void begin_step(const StepHeader& /*header*/) override {
    const bool applies = std::ranges::any_of(layout_.tensors, &rounds_updates_away);
    slices_.assign(applies ? layout_.slices.size() : 0, {});
  }

  void observe(const StepHeader& header, const StepSlice& slice) override {
    if (slices_.empty() || !is_updated(header, slice)) return;
    const Storage& storage = slice.tensor->storage;
    const std::span<const float> before = slice.before[storage.weight()];
    const std::span<const float> after = slice.after[storage.weight()];
    const auto exact = make_step_bound(update_of(header, slice), DType::fp32);
    TileEstimates& tile = tiles_[slice.thread];
    UpdateSizes& sizes = slices_[slice.index];
    for (size_t i = 0; i < before.size(); ++i) {
      if (i % kTileLength == 0)
        exact->estimate(tile_inputs(storage, slice.grad, slice.before, i), tile);
      const double update = std::fabs(tile.weight.value[i % kTileLength] - before[i]);
      if (!std::isfinite(update)) continue;
      sizes.all += update;
      sizes.lost += after[i] == before[i] ? update : 0;
    }
  }

  void end_step(const StepHeader& header) override {
    for (size_t index = 0; index < slices_.size(); ++index) {
      const subject::TensorRecord& tensor = layout_.tensors[layout_.slices[index].tensor];
      UpdateSizes& sizes = tensors_[tensor.name];
      sizes.elements = static_cast<double>(element_count(tensor.extent->shape()));
      sizes.all += slices_[index].all;
      if (!rounds_updates_away(tensor)) continue;
      sizes.lost += slices_[index].lost;
      dtype_ = tensor.storage.format(tensor.storage.weight()).dtype;
      first_step_ = std::min(first_step_, header.iteration);
    }
  }

  void end_run() override {
    // Updates that are lost in a warm-up may be a small share of the whole job's.
    if (source_.trace().is_growing) return;
    // Each tensor counts by its size, so that a small head with a large lr cannot hide the rest.
    double lost = 0;
    double elements = 0;
    for (const auto& [name, sizes] : tensors_) {
      if (sizes.all == 0) continue;
      lost += sizes.elements * sizes.lost / sizes.all;
      elements += sizes.elements;
    }
    if (!(2 * lost > elements)) return;
    const double share = lost / elements;
    for (const auto& [name, sizes] : tensors_) {
      if (!(2 * sizes.lost > sizes.all)) continue;
      faults_.add(
          {"movement",
           Allowable::lost_updates,
           fmt::format("{:.0f}% of the update is lost", 100 * share),
           fmt::format("{} is {} with no fp32 master, and an update below half its spacing rounds "
                       "away",
                       name, traits(dtype_).name),
           {first_step_, 0, name, kWholeTensor, "the lost share", 0, sizes.lost / sizes.all}});
    }
  }

 private:
  const RunLayout& layout_ = source_.layout();
  std::vector<TileEstimates> tiles_{layout_.threads};  // one for each thread
  std::vector<UpdateSizes> slices_;                    // empty where no weight is narrow
  std::map<std::string, UpdateSizes> tensors_;
  DType dtype_{};
  int64_t first_step_ = kMaxElements;
};

}  // namespace

void add_lost_update_check(CheckSet& set) { set.add_for_job<LostUpdateCheck>(); }

}  // namespace optbench::verify
