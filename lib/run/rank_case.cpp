#include "lib/run/rank_case.h"

#include <algorithm>
#include <set>

#include "lib/comm/nccl.h"
#include "lib/core/errors.h"
#include "lib/core/host/ieee_mode.h"
#include "lib/run/case_workload.h"
#include "lib/run/planting.h"
#include "lib/run/rank_setup.h"
#include "lib/subject/digest.h"
#include "lib/subject/metered_backend.h"
#include "lib/suite/case_plan.h"
#include "lib/verify/checks/replicas_check.h"
#include "lib/verify/checks/reshard_check.h"

namespace optbench::suite {
namespace {

using subject::RankSubject;

class RankCase {
 public:
  RankCase(const Case& test, CasePlan plan, const RankSetup& setup, const RunOptions& options,
           const comm::Group& world)
      : test_(test),
        config_(test.config),
        options_(options),
        plan_(with_hooks(std::move(plan), options)),
        setup_(setup),
        peers_(*world),
        data_world_(data_world(setup, options, world)),
        backend_(std::make_shared<subject::MeteredBackend>(setup.backend)),
        weights_(*test.model, config_.weights, config_.seed),
        own_world_(part_of(*data_world_, config_.mesh)),
        subject_(backend_, own_world_, plan_.tensors, plan_.library, plan_.topology.value(),
                 weights_),
        holdings_(peers_, plan_.tensors, subject_) {}

  void run(const ProgressListener& progress, CaseResult& result) {
    describe(result);
    ThreadPool pool(setup_.threads);
    const subject::RunLayout layout = judged_layout(pool.threads());
    CaseWorkload workload(test_, layout);
    subject_.start(plan_.recipe.reload);
    const std::unique_ptr<workload::GradientSource> network = own_network();
    subject::RankRun steps(layout, plan_.recipe, workload.view(), subject_, holdings_,
                           network.get(), pool);

    std::vector<std::unique_ptr<verify::Check>> checks;
    if (plan_.recipe.resumes) {
      checks.push_back(verify::make_reshard_check(
          steps, holdings_, subject_, {[this] { return resumed_copy(); }, sums_alike()}));
    }
    if (config_.applies("replicas"))
      checks.push_back(verify::make_replicas_check(layout, holdings_, subject_));
    judge_steps(steps, options_, progress, result, std::move(checks));
    declare_exceptions(result.findings);
    const bool is_portable =
        config_.grads &&
        (config_.distributed.reduce == optim::ReduceOrder::ordered || !layout.summation_depth);
    if (is_portable)
      result.digest =
          subject::state_digest(subject::GatheredState(peers_, holdings_, subject_), layout);
  }

 private:
  static CasePlan with_hooks(CasePlan plan, const RunOptions& options) {
    if (options.change_setup)
      options.change_setup(plan.library, plan.topology.value().partition.mesh());
    plan.topology.value().options.finalize_gradients = options.finalize_gradients;
    if (plan.resharded) plan.resharded->options.finalize_gradients = options.finalize_gradients;
    return plan;
  }

  static comm::Group data_world(const RankSetup& setup, const RunOptions& options,
                                const comm::Group& world) {
    comm::Group group = setup.uses_nccl ? comm::make_nccl_communicator(world, {}) : world;
    return options.wrap_world ? options.wrap_world(std::move(group)) : group;
  }

  // Null on the ranks that only another layout needs.
  static comm::Group part_of(comm::Communicator& world, const comm::Mesh& mesh) {
    return world.split("the world", world.rank() < mesh.world() ? 0 : -1, world.rank());
  }

  void describe(CaseResult& result) {
    const backend::Description where = backend_->describe();
    note_subject({"optbench", where.backend, where.device, where.isa, data_world_->kind()},
                 setup_.threads, result);
    struct Bytes {
      size_t allocated;
      size_t state;
    };
    const Bytes own{backend_->allocated(),
                    subject_.takes_part() ? subject_.optimizer().local().state_bytes() : 0};
    std::vector<Bytes> all = comm::gather_values(peers_, "the ranks' memory", own);
    all.resize(static_cast<size_t>(config_.mesh.world()));
    for (const Bytes& bytes : all) {
      result.allocated_bytes.push_back(bytes.allocated);
      result.state_bytes_per_element =
          std::max(result.state_bytes_per_element,
                   static_cast<double>(bytes.state) / static_cast<double>(test_.model->elements()));
    }
  }

  subject::RunLayout judged_layout(int threads) const {
    std::vector<subject::TensorRecord> records = plan_.tensors;
    for (size_t tensor = 0; tensor < records.size(); ++tensor)
      records[tensor].piece = holdings_.judged_by(tensor, peers_.rank());
    subject::RunLayout layout = run_layout(test_, std::move(records), plan_.recipe, threads);
    layout.peers = &peers_;
    layout.summation_depth = subject_.topology().summation_depth;
    return layout;
  }

  std::unique_ptr<workload::GradientSource> own_network() {
    if (config_.grads) return nullptr;
    const int rank = peers_.rank();
    network_tp_ =
        peers_.split("tp", own_world_ ? config_.mesh.leader(comm::GroupKind::tp, rank) : -1, rank);
    if (!own_world_) return nullptr;
    workload::NetworkOptions options = network_options(config_);
    options.tp = network_tp_.get();
    options.microbatches =
        subject_.topology().partition.microbatches(options.batching.microbatches, rank);
    return workload::make_network(config_.model, options);
  }

  // NCCL does not promise one order from call to call.
  bool sums_alike() const {
    const subject::Topology& own = subject_.topology();
    const subject::Topology& other = plan_.resharded ? *plan_.resharded : own;
    const bool repeats =
        own.partition.mesh() == other.partition.mesh() &&
        !(setup_.uses_nccl && config_.distributed.reduce == optim::ReduceOrder::native);
    return repeats || (!own.summation_depth && !other.summation_depth);
  }

  std::unique_ptr<RankSubject> resumed_copy() {
    const subject::Topology& topology = plan_.resharded ? *plan_.resharded : subject_.topology();
    auto copy = std::make_unique<RankSubject>(setup_.backend,
                                              part_of(*data_world_, topology.partition.mesh()),
                                              plan_.tensors, plan_.library, topology, weights_);
    if (!plan_.library.resumes_from_file) {
      optim::ShardedStateDict state =
          subject_.optimizer().sharded_state_dict(config_.sharding_type);
      if (options_.change_checkpoint) options_.change_checkpoint(state);
      copy->optimizer().load_sharded_state_dict(state);
      return copy;
    }
    if (subject_.takes_part())
      subject_.optimizer().save_checkpoint(setup_.checkpoint_folder, config_.sharding_type);
    comm::wait_for_all(peers_, "the end of a save");
    if (copy->takes_part()) copy->optimizer().load_checkpoint(setup_.checkpoint_folder);
    return copy;
  }

  void declare_exceptions(verify::Findings& findings) const {
    for (const std::string& reason : subject_.topology().inexact_because)
      findings.exceptions.push_back(
          reason + ": the gradient is held to a summation bound, and all after it is bitwise");
    if (!config_.grads)
      findings.exceptions.emplace_back(
          "a network's matrix products depend on the machine, so the case has no digest");
    std::set<std::string> covers;
    for (size_t tensor = 0; tensor < plan_.tensors.size(); ++tensor) {
      for (const std::optional<SlotFormat>& format : plan_.tensors[tensor].storage.slots.items) {
        if (!format || holdings_.scale_ranges(tensor, *format).empty()) continue;
        covers.insert(format->block == kPerTensor ? "a scale covers a rank's piece, not its tensor"
                                                  : "tp cuts the state's blocks");
      }
    }
    findings.differs_from_one_rank = !covers.empty();
    if (!covers.empty() && !config_.applies("drift"))
      findings.warnings.emplace_back(
          "drift not checked: only it can say what the layout's other scales cost");
    for (const std::string& cover : covers)
      findings.exceptions.push_back(
          cover + ": the state is bitwise the reference's with those ranges, but not one rank's");
  }

  const Case& test_;
  const CaseConfig& config_;
  const RunOptions& options_;
  const CasePlan plan_;
  const RankSetup& setup_;
  comm::Communicator& peers_;
  comm::Group data_world_;
  std::shared_ptr<subject::MeteredBackend> backend_;
  workload::Weights weights_;
  comm::Group own_world_;
  RankSubject subject_;
  subject::Holdings holdings_;
  comm::Group network_tp_;
};

}  // namespace

bool run_rank_of_case(const Case& test, const RunOptions& shared_options, const comm::Group& world,
                      const ProgressListener& progress, CaseResult& result) {
  const IeeeMode ieee;
  const RunOptions options = with_fault(shared_options, test.config, world->rank());
  CasePlan plan = plan_case(test.config, *test.model, test.steps);
  std::optional<RankSetup> setup;
  try {
    setup =
        set_up_rank(test, plan.recipe.resumes && plan.library.resumes_from_file, options, *world);
  } catch (const InputError& error) {
    result.reason = error.what();
  } catch (const ResourceError& error) {
    result.reason = error.what();
  }
  if (setup) RankCase(test, std::move(plan), *setup, options, world).run(progress, result);
  return setup.has_value();
}

}  // namespace optbench::suite
