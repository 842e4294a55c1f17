#include "lib/bench/memory_gauge.h"
#include "lib/comm/nccl.h"
#include "lib/core/host/ieee_mode.h"
#include "lib/run/rank_setup.h"
#include "lib/run/timing/timed_ranks.h"
#include "lib/subject/rank_subject.h"

namespace optbench::suite {
namespace {

class TimedRank final : public TimedCase {
 public:
  TimedRank(const Case& test, const RunOptions& options, comm::Group world)
      : plan_(plan_timed_case(test)),
        world_(std::move(world)),
        rank_(set_up_rank(test, false, options, *world_)),
        weights_(*test.model, test.config.weights, test.config.seed) {
    const IeeeMode ieee;
    const CaseConfig& config = test.config;
    const comm::Group data = rank_.uses_nccl ? comm::make_nccl_communicator(world_, {}) : world_;
    const bool gauges = share_devices(options.job != nullptr);
    const bench::MemoryGauge gauge(rank_.backend.get());
    meet();
    subject::RankSubject& subject = subject_.emplace(
        rank_.backend, data, plan_.tensors, plan_.library, plan_.topology.value(), weights_);
    subject.start(subject::Reload::none);

    // A network's gradients take no other time than any others.
    const workload::Gradients source(*test.model,
                                     config.grads.value_or(workload::GradientPattern::gaussian),
                                     config.seed, test.steps, config.batching());
    ThreadPool pool(rank_.threads);
    subject::StepHeader header;
    header.iteration = 1;
    header.steps.assign(plan_.tensors.size(), 1);
    header.loss_scale = plan_.recipe.loss_scaling.scale;
    const auto warm_up = [&] {
      for (int count = 0; count < kWarmUpSteps; ++count)
        subject.step(header, plan_.recipe, source, pool);
      meet();
    };
    uint64_t peak = 0;
    gauges ? void(peak = gauge.peak_during(warm_up)) : warm_up();
    meet();
    subject.keep_gradients(header, plan_.recipe, source, pool);
    add_up_ranks(peak);
  }

  void reset() override { subject_.value().restore_gradients(); }

  subject::StepTimes step() override {
    meet();
    const auto all =
        comm::gather_values(*world_, "the ranks' times", subject_.value().repeat_step());
    return *std::max_element(all.begin(), all.end(),
                             [](const auto& a, const auto& b) { return a.seconds < b.seconds; });
  }

  std::vector<float> sample_state() override {
    const subject::RankSubject& subject = subject_.value();
    const auto length = [&](size_t tensor) {
      return plan_.tensors[tensor].frozen ? 0 : subject.piece(tensor).length;
    };
    size_t longest = 0;
    for (size_t tensor = 0; tensor < plan_.tensors.size(); ++tensor)
      longest = length(tensor) > length(longest) ? tensor : longest;
    std::vector<float> own;
    if (length(longest) > 0)
      own = sample_of(subject, longest, plan_.tensors[longest].storage, length(longest));
    std::vector<float> all;
    for (const std::vector<float>& part : comm::gather_lists(*world_, "a sample of the state", own))
      all.insert(all.end(), part.begin(), part.end());
    return all;
  }

 private:
  void meet() { comm::wait_for_all(*world_, "the start of a measurement"); }

  // Gives whether this is the first rank in its memory: a GPU's, or else its process's.
  bool share_devices(bool is_process) {
    const backend::Description device = rank_.backend->describe();
    const std::vector<std::string> places =
        comm::gather_texts(*world_, "the ranks' devices", device.place);
    const auto first = std::find(places.begin(), places.end(), device.place) - places.begin();
    setup.backend = device.backend;
    setup.threads = rank_.threads;
    counts_traffic_ = is_process || first == 0;
    return first == world_->rank() || (is_process && device.backend == "cpu");
  }

  void add_up_ranks(uint64_t peak) {
    subject::RankSubject& subject = subject_.value();
    bench::Timing& timing = setup.timing;
    bench::Traffic traffic;
    for (size_t index = 0; index < plan_.tensors.size(); ++index) {
      const subject::TensorRecord& tensor = plan_.tensors[index];
      if (tensor.frozen) continue;
      traffic.add_tensor(tensor.storage, subject.piece(index).length,
                         plan_.library.options.step.skip_non_finite);
      timing.elements += element_count(tensor.shape);
    }
    if (counts_traffic_) setup.traffic = traffic;
    struct Share {
      double bytes;
      subject::MemoryUse memory;
    };
    const optim::RankCost& cost = subject.optimizer().cost();
    const Share own{traffic.bytes(), {cost.resting(), peak}};
    for (const Share& share : comm::gather_values(*world_, "the ranks' costs", own)) {
      timing.bytes_moved += share.bytes;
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

  const CasePlan plan_;
  comm::Group world_;
  RankSetup rank_;
  workload::Weights weights_;
  std::optional<subject::RankSubject> subject_;
  bool counts_traffic_ = true;
};

}  // namespace

std::unique_ptr<TimedCase> make_timed_rank(const Case& test, const RunOptions& options,
                                           const comm::Group& world) {
  return std::make_unique<TimedRank>(test, options, world);
}

}  // namespace optbench::suite
