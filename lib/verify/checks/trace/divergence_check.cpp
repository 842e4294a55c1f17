#include "lib/verify/checks/trace/job_checks.h"

#include <fmt/format.h>

#include <cmath>
#include <mutex>

#include "lib/core/text.h"

namespace optbench::verify {
namespace {

int64_t non_finite_among(std::span<const float> values) {
  return std::count_if(values.begin(), values.end(),
                       [](float value) { return !std::isfinite(value); });
}

class DivergenceCheck final : public JobCheck {
 public:
  using JobCheck::JobCheck;

  void begin_step(const StepHeader& header) override {
    see_states_before(header.iteration);
    sampled_.assign(source_.file()->tensors.size(), {});
  }

  // The recorder counts in the whole tensor. Of another producer's, only the saved part is known.
  void observe(const StepHeader& /*header*/, const StepSlice& slice) override {
    if (source_.file()->launch > 0) return;
    for (const Slot slot : kSlots) {
      const int64_t before = non_finite_among(slice.before[slot]);
      const int64_t after = non_finite_among(slice.after[slot]);
      if (before + after == 0) continue;
      const std::lock_guard lock(mutex_);
      sampled_[slice.range.tensor].non_finite_before[slot] += before;
      sampled_[slice.range.tensor].non_finite_after[slot] += after;
    }
  }

  void end_step(const StepHeader& header) override {
    const subject::TraceFile& file = *source_.file();
    for (size_t index = 0; index < file.tensors.size(); ++index) {
      const subject::WholeTensor& counts =
          file.launch > 0 ? file.saved[index].whole : sampled_[index];
      see(file, index, counts.non_finite_before, header.iteration - 1);
      see_other_state(file, index, header.iteration);
      see_step(file, index, counts);
    }
    if (source_.ends_iteration()) last_seen_ = header.iteration;
  }

  void end_run() override { see_states_before(kMaxElements); }

 private:
  void see_states_before(int64_t iteration) {
    const std::vector<subject::JobEvent>& states = source_.trace().history().states;
    for (; next_state_ < states.size() && states[next_state_].step < iteration; ++next_state_) {
      const subject::JobEvent& state = states[next_state_];
      for (const auto& entry : state.files) {
        const auto file = source_.trace().open(state, entry.first);
        for (size_t index = 0; index < file->tensors.size(); ++index) {
          PerSlot<int64_t> counts = file->saved[index].whole.non_finite_before;
          // A job may have cast its model for export since its last step.
          if (state.kind == subject::JobEvent::Kind::end && file->header.edited)
            counts[Slot::param] = 0;
          see_other_state(*file, index, state.step);
          see(*file, index, counts, state.step);
        }
      }
      last_seen_ = state.step;
    }
  }

  // `counts` are of the state after step `ended`. Some weights may be infinite from the first, as
  // in a mask; a moment starts at zero.
  void see(const subject::TraceFile& file, size_t index, const PerSlot<int64_t>& counts,
           int64_t ended) {
    const bool has_some = counts[Slot::param] + counts[Slot::master] > 0 &&
                          counts[Slot::param] != file.extent(index).shard_length();
    const bool is_mask =
        masks_.try_emplace({file.tensors[index].name, file.header.rank}, has_some).first->second;
    for (const Slot slot : kCausalOrder) {
      if (counts[slot] == 0 || (is_weight(slot) && is_mask)) continue;
      return blame(file, index, name_of(slot), counts[slot], ended,
                   last_seen_ && *last_seen_ < ended
                       ? fmt::format("between steps {} and {}", *last_seen_, ended + 1)
                       : fmt::format("before step {}", ended + 1));
    }
  }

  void see_step(const subject::TraceFile& file, size_t index, const subject::WholeTensor& counts) {
    for (const Slot slot : kCausalOrder) {
      // A master that the step makes starts as the parameter.
      const bool is_new_master = slot == Slot::master && file.saved[index].before[slot] == nullptr;
      const int64_t before = counts.non_finite_before[is_new_master ? Slot::param : slot];
      if (counts.non_finite_after[slot] > before)
        return blame(file, index, name_of(slot), counts.non_finite_after[slot] - before,
                     file.header.iteration, fmt::format("in step {}", file.header.iteration));
    }
  }

  void see_other_state(const subject::TraceFile& file, size_t index, int64_t ended) {
    for (const auto& [key, count] : file.saved[index].whole.state_nans)
      blame(file, index, key, count, ended, fmt::format("by the end of step {}", ended));
  }

  void blame(const subject::TraceFile& file, size_t index, std::string_view state, int64_t count,
             int64_t step, const std::string& when) {
    const std::string& name = file.tensors[index].name;
    faults_.add(
        {"finite",
         std::nullopt,
         "the job diverged",
         fmt::format("{} of {}{} became infinite or NaN {}", counted(count, "value"),
                     state == name_of(Slot::param) ? "" : fmt::format("{} of ", state), name, when),
         {step, file.header.rank, name, kWholeTensor, fmt::format("non-finite values in {}", state),
          0, static_cast<double>(count)}});
  }

  std::mutex mutex_;
  std::vector<subject::WholeTensor> sampled_;  // of the current file
  std::map<std::pair<std::string, int>, bool> masks_;
  size_t next_state_ = 0;
  std::optional<int64_t> last_seen_;  // the step after which all ranks' state was last counted
};

}  // namespace

void add_divergence_check(CheckSet& set) { set.add_for_job<DivergenceCheck>(); }

}  // namespace optbench::verify
