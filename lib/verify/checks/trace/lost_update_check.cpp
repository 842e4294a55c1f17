#include "lib/verify/checks/trace/job_checks.h"

#include <cmath>

#include "lib/verify/bounds/step_bound.h"

namespace optbench::verify {
namespace {

class LostUpdateCheck final : public JobCheck {
 public:
  explicit LostUpdateCheck(RecordedJob& job) : JobCheck(job), sums_(job.lost_updates) {}

  void begin_step(const StepHeader& /*header*/) override {
    const bool applies = std::ranges::any_of(layout_.tensors, &rounds_updates_away);
    slices_.assign(applies ? layout_.slices.size() : 0, {});
  }

  void observe(const StepHeader& header, const StepSlice& slice) override {
    if (slices_.empty() || !is_updated(header, slice)) return;
    const Storage& storage = slice.tensor->storage;
    // No element has an exact update of its own there, and the matrix check adds the sizes.
    if (storage.rule().reach == Reach::matrix) return;
    const std::span<const float> before = slice.before[storage.weight()];
    const std::span<const float> after = slice.after[storage.weight()];
    const auto exact = make_step_bound(measured_update_of(header, slice), DType::fp32);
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
    for (size_t index = 0; index < slices_.size(); ++index)
      sums_.add(layout_.tensors[layout_.slices[index].tensor], header.iteration, slices_[index]);
  }

  void end_run() override {
    // Updates that are lost in a warm-up may be a small share of the whole job's.
    if (!source_.trace().is_growing) sums_.judge(faults_);
  }

 private:
  const RunLayout& layout_ = source_.layout();
  std::vector<TileEstimates> tiles_{layout_.threads};  // one for each thread
  std::vector<UpdateSizes> slices_;                    // empty where no weight is narrow
  LostUpdates& sums_;
};

}  // namespace

void add_lost_update_check(CheckSet& set) { set.add_for_job<LostUpdateCheck>(); }

}  // namespace optbench::verify
