#include "lib/run/timing/timed_case.h"

#include "lib/bench/memory_gauge.h"
#include "lib/core/host/ieee_mode.h"
#include "lib/optim/staged_rule.h"
#include "lib/run/rig.h"

namespace optbench::run {
namespace {

// These steps settle the subject's memory, and let it compile or tune itself.
constexpr int kWarmUpSteps = 2;
constexpr int64_t kSampledElements = 4096;

class TimedRig final : public TimedCase {
 public:
  TimedRig(const Case& test, const RunOptions& options, const comm::Group& world)
      : rig_(make_rig(test, options, world, Purpose::timing)) {
    const IeeeMode ieee;
    const auto [measures_memory, counts_traffic] = share_devices();
    const bench::MemoryGauge gauge(rig_->setup.backend.get());
    meet();
    setup.backend = rig_->make_subject().backend;
    setup.threads = rig_->setup.threads;
    const subject::StepHeader first = *rig_->start().next();
    uint64_t peak = 0;
    rig_->prepare_repeats(first, [&, measures = measures_memory](const Rig::Step& step) {
      const auto warm_up = [&] {
        for (int count = 0; count < kWarmUpSteps; ++count) step();
        meet();
      };
      meet();
      measures ? void(peak = gauge.peak_during(warm_up)) : warm_up();
      meet();
    });
    const bench::Traffic traffic = count_updated(first);
    if (counts_traffic) setup.traffic = traffic;
    add_up_ranks(traffic.bytes(), peak);
  }

  void reset() override { rig_->restore_gradients(); }

  subject::StepTimes step() override {
    meet();
    return std::ranges::max(from_each_rank("the ranks' times", rig_->repeat_step()), {},
                            &subject::StepTimes::seconds);
  }

  std::vector<float> sample_state() override {
    std::vector<float> own;
    for (const Slot slot : kSlots) {
      if (sampled_length_ == 0 || !rig_->plan.tensors[sampled_].storage.has(slot)) continue;
      const auto count = static_cast<size_t>(std::min(sampled_length_, kSampledElements));
      own.resize(own.size() + count);
      rig_->state().read_state(sampled_, slot, 0, std::span(own).last(count));
    }
    if (!rig_->world) return own;
    std::vector<float> all;
    for (const std::vector<float>& part :
         comm::gather_lists(*rig_->world, "a sample of the state", own))
      all.insert(all.end(), part.begin(), part.end());
    return all;
  }

 private:
  void meet() const {
    if (rig_->world) comm::wait_for_all(*rig_->world, "the start of a measurement");
  }

  template <class T>
  std::vector<T> from_each_rank(std::string_view what, const T& own) const {
    return rig_->world ? comm::gather_values(*rig_->world, what, own) : std::vector<T>{own};
  }

  // Gives whether this is the first rank in its memory (a GPU's, or else its process's), and
  // whether it is on its process's first device.
  std::pair<bool, bool> share_devices() const {
    if (!rig_->world) return {true, true};
    const backend::Description device = rig_->setup.backend->describe();
    const std::vector<std::string> places =
        comm::gather_texts(*rig_->world, "the ranks' devices", device.place);
    const auto first = std::find(places.begin(), places.end(), device.place) - places.begin();
    const bool is_process = rig_->options.mpi_world != nullptr;
    return {first == rig_->world->rank() || (is_process && device.backend == "cpu"),
            is_process || first == 0};
  }

  // Counts the tensors that the step updates, and picks the longest of them to sample. Gives this
  // rank's traffic.
  bench::Traffic count_updated(const subject::StepHeader& header) {
    bench::Traffic traffic;
    const bool is_one_gpu = !rig_->world && setup.backend == "cuda";
    for (size_t index = 0; index < header.steps.size(); ++index) {
      if (header.steps[index] == 0) continue;
      const subject::TensorRecord& tensor = rig_->plan.tensors[index];
      const int64_t length = rig_->owned_length(index);
      traffic.add_tensor(tensor.storage, length, rig_->test.config.skips_non_finite,
                         is_one_gpu && !optim::is_staged(tensor.storage.rule()));
      setup.timing.elements += element_count(tensor.shape);
      if (length > sampled_length_) sampled_ = index;
      sampled_length_ = std::max(sampled_length_, length);
    }
    return traffic;
  }

  void add_up_ranks(double bytes_moved, uint64_t peak) {
    struct Share {
      double bytes_moved;
      subject::MemoryUse memory;
    };
    bench::Timing& timing = setup.timing;
    const optim::RankCost cost = rig_->cost();
    const Share own{bytes_moved,
                    rig_->memory_elsewhere().value_or(subject::MemoryUse{cost.resting(), peak})};
    for (const Share& share : from_each_rank("the ranks' costs", own)) {
      timing.bytes_moved += share.bytes_moved;
      timing.memory.resting += share.memory.resting;
      timing.memory.peak += share.memory.peak;
    }
    subject::StepTimes sent;
    for (const optim::Traffic& part : cost.traffic) {
      for (const auto& [collective, phase] :
           {std::pair{optim::kGradientReduceScatter, "reduce_scatter"},
            {optim::kGradientAllReduce, "all_reduce"},
            {optim::kParameterGather, "all_gather"}}) {
        if (part.collective == collective) sent.add(phase, static_cast<double>(part.sent_bytes));
      }
    }
    timing.sent_bytes = sent.phases;
  }

  std::unique_ptr<Rig> rig_;
  size_t sampled_ = 0;
  int64_t sampled_length_ = 0;
};

}  // namespace

std::unique_ptr<TimedCase> make_timed_case(const Case& test, const RunOptions& options,
                                           const comm::Group& world) {
  return std::make_unique<TimedRig>(test, options, world);
}

}  // namespace optbench::run
