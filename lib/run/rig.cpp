#include "lib/run/rig.h"

#include <fmt/format.h>

#include <bit>
#include <cmath>

#include "lib/comm/nccl.h"
#include "lib/core/host/host.h"
#include "lib/core/host/ieee_mode.h"
#include "lib/optim/state_layout.h"
#include "lib/reference/rounding.h"
#include "lib/run/layout_cost.h"
#include "lib/run/memory_budget.h"
#include "lib/run/planting.h"
#include "lib/subject/drive/one_rank_run.h"
#include "lib/subject/drive/replay.h"
#include "lib/subject/faults/fault.h"

namespace optbench::run {
namespace {

using subject::RankSubject;

suite::CasePlan plan_for(const Case& test, Purpose purpose) {
  suite::CasePlan plan = suite::plan_case(test.config, *test.model, test.steps);
  if (purpose == Purpose::judging) return plan;
  plan.library.options.step.schedule = plan.recipe.schedule = {};
  plan.recipe.intermittent.assign(plan.tensors.size(), false);
  plan.recipe.resumes = false;
  return plan;
}

RankSetup set_up_alone(const Case& test, const RunOptions& options, Purpose purpose) {
  RankSetup setup;
  setup.threads = test.config.threads > 0 ? test.config.threads : usable_cores();
  if (test.config.tests_library()) setup.backend = options.make_backend(test.config);
  // A case that is timed has just been judged, which takes more memory.
  if (purpose == Purpose::judging)
    setup.copies = std::min(
        options.most_copies,
        copies_that_fit(test, {available_memory(),
                               setup.backend ? setup.backend->free_device_bytes() : std::nullopt}));
  return setup;
}

// torchao's FP8 has a least scale, and so is declared as a table of FP8's values over their
// largest.
bool is_fp8_table(const Codebook& book) {
  constexpr size_t kFiniteValues = 253;
  return book.codes.size() == kFiniteValues && std::ranges::all_of(book.codes, [](float code) {
           const auto value = static_cast<float>(code * traits(DType::fp8).max);
           return std::fabs(reference::nearest(DType::fp8, value) - value) <=
                  0x1p-22F * std::fabs(value);
         });
}

std::string format_text(const subject::TensorRecord& tensor, Slot slot) {
  if (!tensor.storage.has(slot)) return "nothing";
  SlotFormat format = tensor.storage.format(slot);
  if (const auto& book = format.codebook) {
    if (!is_fp8_table(*book))
      return fmt::format("{}-bit codes in blocks of {}", std::bit_width(book->codes.size() - 1),
                         format.block);
    format.dtype = DType::fp8;
  }
  return fmt::format("{}{}{}{}", format.rounding == Rounding::stochastic ? "stochastic " : "",
                     format.scaled ? "scaled " : "",
                     format.is_remainder() ? "a remainder" : traits(format.dtype).name,
                     format.scaled && format.block != kPerTensor
                         ? fmt::format(" in blocks of {}", format.block)
                         : "");
}

// A subject may replace a default of fp32, with a warning, but not a format that the case asks for.
// The exception is a quantised format, which its packages leave out for small and ragged tensors.
void compare_formats(const std::vector<subject::TensorRecord>& asked,
                     const std::vector<subject::TensorRecord>& own,
                     std::vector<std::string>& warnings) {
  std::set<std::string> differences;
  const auto is_quantised = [](const subject::TensorRecord& tensor, Slot slot) {
    if (!tensor.storage.has(slot)) return false;
    const SlotFormat& format = tensor.storage.format(slot);
    return format.codebook != nullptr || format.dtype == DType::fp8;
  };
  PerSlot<bool> quantises_some{};
  for (size_t index = 0; index < asked.size(); ++index) {
    for (const Slot slot : kMoments) {
      quantises_some[slot] = quantises_some[slot] ||
                             (is_quantised(own[index], slot) && is_quantised(asked[index], slot));
    }
  }
  for (size_t index = 0; index < asked.size(); ++index) {
    for (const Slot slot : kSlots) {
      const std::string wanted = format_text(asked[index], slot);
      const std::string kept = format_text(own[index], slot);
      if (wanted == kept) continue;
      if (is_quantised(asked[index], slot) && !is_quantised(own[index], slot) &&
          quantises_some[slot]) {
        differences.insert(fmt::format("it keeps some tensors' {} as {}", name_of(slot), kept));
        continue;
      }
      const std::string text =
          fmt::format("it keeps {} as {}, not as {}", name_of(slot), kept, wanted);
      if (wanted != "fp32") throw subject::Unsupported(text);
      differences.insert(text);
    }
  }
  warnings.insert(warnings.end(), differences.begin(), differences.end());
}

// For the built-in torchao subjects, --rounding stochastic stands for torchao's own option, which
// reaches only weights with no master. Returns whether that leaves out a moment's rounding.
bool round_moments_to_nearest(std::vector<subject::TensorRecord>& asked) {
  bool any = false;
  for (subject::TensorRecord& tensor : asked) {
    Storage& storage = tensor.storage;
    if (storage.format(storage.weight()).rounding != Rounding::stochastic) continue;
    for (const Slot slot : kMoments) {
      std::optional<SlotFormat>& format = storage.slots[slot];
      if (!format || format->rounding != Rounding::stochastic) continue;
      format->rounding = Rounding::nearest;
      any = true;
    }
  }
  return any;
}

// A subject that holds the whole model, and is given the logical gradient.
class WholeRig final : public Rig {
 public:
  WholeRig(const Case& assembled, const RunOptions& how, Purpose purpose)
      : Rig(assembled, how, nullptr, purpose) {}

  subject::SubjectDescription make_subject() override {
    // Another subject writes its own formats into the plan, and the library reads the layout's.
    if (!backend_) make_other_subject();
    layout_ = std::make_unique<subject::RunLayout>(lay_out(plan.tensors));
    if (backend_) subject_ = subject::make_library_subject(backend_, *layout_, plan.library);
    if (hooks_.wrap_subject) subject_ = hooks_.wrap_subject(std::move(subject_));
    return subject_->describe();
  }

  subject::StepSource& start() override {
    driver_ = std::make_unique<Driver>(*this, *layout_);
    steps_ = std::make_unique<subject::OneRankRun>(*layout_, plan.recipe, driver_->workload(),
                                                   *subject_, driver_->pool);
    return *steps_;
  }

  Bytes bytes() const override {
    Bytes bytes{backend_ ? backend_->allocated() : 0};
    for (const subject::TensorRecord& tensor : layout_->tensors)
      bytes.state += optim::state_bytes(tensor.storage, tensor.shape, tensor.length);
    return bytes;
  }

  const subject::StateReader& state() const override { return *subject_; }
  int64_t owned_length(size_t tensor) const override { return layout_->tensors[tensor].length; }

  void prepare_repeats(const subject::StepHeader& /*first*/,
                       const std::function<void(const Step&)>& warm_up) override {
    steps_.reset();
    driver_.reset();
    warm_up([&] { repeat_step(); });
  }

  subject::StepTimes repeat_step() override {
    const std::optional<subject::StepTimes> times = subject_->repeat_step();
    if (!times) throw subject::Unsupported("it has no repeat_step, so it cannot be timed");
    return *times;
  }

  optim::RankCost cost() override { return cost_of_case(plan).ranks.front(); }
  std::optional<subject::MemoryUse> memory_elsewhere() override {
    return subject_->memory_elsewhere();
  }

 private:
  void make_other_subject() {
    const CaseConfig& config = test.config;
    std::vector<subject::TensorRecord> asked = plan.tensors;
    const subject::SubjectRequest request{plan.tensors,
                                          plan.recipe,
                                          test.steps,
                                          config.seed,
                                          config.backend,
                                          setup.threads,
                                          config.view_offset,
                                          config.memory_format,
                                          config.restart_memory_format,
                                          test.is_timed,
                                          purpose_ == Purpose::timing};
    const auto registered = subject::registered_subjects().find(config.subject);
    if (config.fault != nullptr) {
      subject_ = subject::make_scalar_subject(request, config.fault->scalar);
    } else if (registered != subject::registered_subjects().end()) {
      subject_ = registered->second(request);
    } else {
      subject_ = options.python->make_subject(config.subject, request);
    }
    if (config.subject.starts_with("torchao-") && config.subject.find(':') == std::string::npos &&
        round_moments_to_nearest(asked))
      plan.unchecked.push_back(
          {"stochastic rounding of the moments", "torchao rounds them to nearest"});
    compare_formats(asked, plan.tensors, warnings);
    for (subject::TensorRecord& tensor : plan.tensors) config.variants.apply_to(tensor.storage);
  }

  std::unique_ptr<subject::RunLayout> layout_;
  std::unique_ptr<subject::Subject> subject_;
  std::unique_ptr<Driver> driver_;
  std::unique_ptr<subject::OneRankRun> steps_;
};

// One rank of the library's distributed optimizer. The checks talk over `world` itself, and the
// optimizer over `data_world_`, so that a fault in its communicator cannot reach them.
class DistributedRig final : public Rig {
 public:
  DistributedRig(const Case& assembled, const RunOptions& how, comm::Group ranks, Purpose purpose)
      : Rig(assembled, how, std::move(ranks), purpose) {
    plan.topology.value().options.finalize_gradients = hooks_.finalize_gradients;
    if (plan.resharded) plan.resharded->options.finalize_gradients = hooks_.finalize_gradients;
  }

  subject::SubjectDescription make_subject() override {
    data_world_ = setup.uses_nccl ? comm::make_nccl_communicator(world, {}) : world;
    if (hooks_.wrap_world) data_world_ = hooks_.wrap_world(data_world_);
    subject_ = subject_under(plan.topology.value());
    bytes_ = {backend_->allocated(),
              subject_->takes_part() ? subject_->optimizer().local().state_bytes() : 0};
    const backend::Description where = backend_->describe();
    return {"optbench", where.backend, where.device, where.isa, data_world_->kind()};
  }

  subject::StepSource& start() override {
    holdings_ = std::make_unique<subject::Holdings>(*world, plan.tensors, *subject_);
    std::vector<subject::TensorRecord> records = plan.tensors;
    for (size_t tensor = 0; tensor < records.size(); ++tensor)
      records[tensor].piece = holdings_->judged_by(tensor, world->rank());
    layout_ = std::make_unique<subject::RunLayout>(lay_out(std::move(records)));
    driver_ = std::make_unique<Driver>(*this, *layout_);
    subject_->start(plan.recipe.reload);
    judged_ = std::make_unique<subject::JudgedState>(*layout_, *holdings_, *subject_);
    if (!test.config.grads) make_own_network();
    steps_ =
        std::make_unique<subject::RankRun>(*layout_, plan.recipe, driver_->workload(), *subject_,
                                           *holdings_, *judged_, own_network_.get(), driver_->pool);
    ranks_.emplace(verify::LiveRanks{*steps_, *holdings_, *subject_,
                                     [this] { return resumed_copy(); }, sums_alike()});
    return *steps_;
  }

  Bytes bytes() const override { return bytes_; }
  const subject::StateReader& state() const override { return *subject_; }
  int64_t owned_length(size_t tensor) const override { return subject_->piece(tensor).length; }
  const verify::LiveRanks* ranks() const override { return ranks_ ? &*ranks_ : nullptr; }

  // The copy of the gradients is made after the warm-up, whose peak of memory is measured.
  void prepare_repeats(const subject::StepHeader& first,
                       const std::function<void(const Step&)>& warm_up) override {
    ranks_.reset();
    steps_.reset();
    judged_.reset();
    own_network_.reset();
    driver_->baselines.reset();
    // A network's activations would count in the peak, and its gradients take no other time.
    if (!test.config.grads)
      driver_->gradients = std::make_unique<workload::Gradients>(
          *test.model, workload::GradientPattern::gaussian, test.config.seed, test.steps,
          test.config.batching());
    warm_up([&] { subject_->step(first, plan.recipe, *driver_->gradients, driver_->pool); });
    subject_->keep_gradients(first, plan.recipe, *driver_->gradients, driver_->pool);
    driver_.reset();
  }

  void restore_gradients() override { subject_->restore_gradients(); }
  subject::StepTimes repeat_step() override { return subject_->repeat_step(); }
  optim::RankCost cost() override { return subject_->optimizer().cost(); }

 private:
  // On a rank that only the case's other layout needs, the subject holds nothing.
  std::unique_ptr<RankSubject> subject_under(const subject::Topology& topology) {
    const int rank = world->rank();
    const comm::Group part =
        data_world_->split("the world", rank < topology.partition.mesh().world() ? 0 : -1, rank);
    return std::make_unique<RankSubject>(backend_, part, plan.tensors, plan.library, topology,
                                         weights_);
  }

  // This rank's share of a trained network.
  void make_own_network() {
    const int rank = world->rank();
    const bool takes_part = subject_->takes_part();
    network_tp_ = world->split(
        "tp", takes_part ? test.config.mesh.leader(comm::GroupKind::tp, rank) : -1, rank);
    if (!takes_part) return;
    workload::NetworkOptions network = network_options();
    network.tp = network_tp_.get();
    network.microbatches =
        subject_->topology().partition.microbatches(network.batching.microbatches, rank);
    own_network_ = workload::make_network(test.config.model, network);
  }

  // Whether the resumed copy sums gradients in the subject's order. NCCL does not promise one order
  // from call to call.
  bool sums_alike() const {
    const subject::Topology& own = subject_->topology();
    const subject::Topology& other = plan.resharded ? *plan.resharded : own;
    const bool repeats =
        own.partition.mesh() == other.partition.mesh() &&
        !(setup.uses_nccl && test.config.distributed.reduce == optim::ReduceOrder::native);
    return repeats || (!own.summation_depth && !other.summation_depth);
  }

  std::unique_ptr<RankSubject> resumed_copy() {
    auto copy = subject_under(plan.resharded ? *plan.resharded : subject_->topology());
    if (!plan.library.resumes_from_file) {
      optim::ShardedStateDict state =
          subject_->optimizer().sharded_state_dict(test.config.sharding_type);
      if (hooks_.change_checkpoint) hooks_.change_checkpoint(state);
      copy->optimizer().load_sharded_state_dict(state);
      return copy;
    }
    if (subject_->takes_part())
      subject_->optimizer().save_checkpoint(setup.checkpoint_folder, test.config.sharding_type);
    comm::wait_for_all(*world, "the end of a save");
    if (copy->takes_part()) copy->optimizer().load_checkpoint(setup.checkpoint_folder);
    return copy;
  }

  comm::Group data_world_;
  std::unique_ptr<RankSubject> subject_;
  Bytes bytes_;
  std::unique_ptr<subject::Holdings> holdings_;
  std::unique_ptr<subject::RunLayout> layout_;
  std::unique_ptr<Driver> driver_;
  std::unique_ptr<subject::JudgedState> judged_;
  comm::Group network_tp_;
  std::unique_ptr<workload::GradientSource> own_network_;
  std::unique_ptr<subject::RankRun> steps_;
  std::optional<verify::LiveRanks> ranks_;
};

}  // namespace

Rig::Rig(const Case& assembled, const RunOptions& how, comm::Group ranks, Purpose purpose)
    : test(assembled),
      options(how),
      world(std::move(ranks)),
      plan(plan_for(test, purpose)),
      setup(world ? set_up_rank(test, plan.recipe.resumes && plan.library.resumes_from_file,
                                options, *world)
                  : set_up_alone(test, options, purpose)),
      purpose_(purpose),
      hooks_(hooks_for(test, world ? world->rank() : 0)),
      weights_(*test.model, test.config.weights, test.config.seed) {
  if (hooks_.change_setup) hooks_.change_setup(plan.library, test.config.mesh);
  if (setup.backend)
    backend_ = std::make_shared<subject::MeteredBackend>(
        hooks_.wrap_backend ? hooks_.wrap_backend(setup.backend) : setup.backend);
}

Rig::Driver::Driver(const Rig& rig, const subject::RunLayout& layout)
    : pool(rig.setup.threads), weights(rig.weights_) {
  const CaseConfig& config = rig.test.config;
  if (rig.test.make_gradients) {
    gradients = rig.test.make_gradients();
  } else if (config.replay) {
    gradients = config.replay->gradients(config.seed);
  } else if (config.grads) {
    gradients = std::make_unique<workload::Gradients>(*rig.test.model, *config.grads, config.seed,
                                                      rig.test.steps, config.batching());
  } else {
    gradients = workload::make_network(config.model, rig.network_options());
    baselines = std::make_unique<subject::TrainingBaselines>(layout, config.model,
                                                             rig.network_options(), weights);
  }
}

subject::RunLayout Rig::lay_out(std::vector<subject::TensorRecord> tensors) const {
  const auto is_power_of_two = [](double value) { return reference::binade(value) == value; };
  const subject::Promises promises = test.config.promises();
  // The step check can name a mix-up of memory layouts only in a tensor that one slice holds.
  subject::RunLayout layout(std::move(tensors), test.steps, setup.threads,
                            promises.reference_bits ? 0 : subject::kLongSlice);
  layout.promises = promises;
  layout.copies = purpose_ == Purpose::judging ? setup.copies : subject::Copies::none;
  layout.seed = test.config.seed;
  layout.microbatches = test.config.batching().microbatches;
  const LossScaling& scaling = plan.recipe.loss_scaling;
  layout.loss_scale_is_exact = is_power_of_two(scaling.scale) && is_power_of_two(scaling.min_scale);
  layout.peers = world.get();
  if (plan.topology) layout.summation_depth = plan.topology->summation_depth;
  return layout;
}

workload::NetworkOptions Rig::network_options() const {
  const CaseConfig& config = test.config;
  const workload::Batching batching = config.batching();
  return {config.precision.fp8, config.seed, batching,
          config.has_ranks() || batching.microbatches > 1 || config.sequence_parallel,
          config.sequence_parallel};
}

std::unique_ptr<Rig> make_rig(const Case& test, const RunOptions& options, const comm::Group& world,
                              Purpose purpose) {
  const IeeeMode ieee;
  if (world) return std::make_unique<DistributedRig>(test, options, world, purpose);
  return std::make_unique<WholeRig>(test, options, purpose);
}

}  // namespace optbench::run
