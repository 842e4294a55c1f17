// A rig is a case put together on one rank: its device, subject, workload and steps. `judge` and
// the timing both take one from make_rig, so `bench` times the assembly that it has checked.
#pragma once

#include "lib/run/rank_setup.h"
#include "lib/subject/drive/live_run.h"
#include "lib/subject/metered_backend.h"
#include "lib/suite/case_plan.h"
#include "lib/verify/verifier.h"
#include "lib/workload/networks.h"

namespace optbench::run {

// A rig for timing gives every tensor a gradient, holds the learning rate at its peak, and keeps no
// copy of the state and no checkpoint. In all else it is the rig that is judged.
enum class Purpose : uint8_t { judging, timing };

// Call make_subject, then start, then any of the rest. With ranks, all of them make each call.
class Rig {
 public:
  // Takes one more step with the same gradients.
  using Step = std::function<void()>;

  // The bytes that this rank's subject holds before its first step.
  struct Bytes {
    size_t allocated = 0;  // through optbench's back end
    size_t state = 0;
  };

  Rig(const Rig&) = delete;
  Rig& operator=(const Rig&) = delete;
  virtual ~Rig() = default;

  // Allocates the optimizer under test. Throws subject::Unsupported if it cannot run the case.
  virtual subject::SubjectDescription make_subject() = 0;
  // Gives the subject its first weights. The source takes a step each time it is asked for one.
  virtual subject::StepSource& start() = 0;

  virtual Bytes bytes() const = 0;
  // This rank's part of the state, and how many elements of a tensor that part has.
  virtual const subject::StateReader& state() const = 0;
  virtual int64_t owned_length(size_t tensor) const = 0;
  // Null unless the case runs the distributed optimizer.
  virtual const verify::LiveRanks* ranks() const { return nullptr; }

  // For timing, once the first step is taken. It frees what only the steps' source needed, calls
  // `warm_up`, and keeps the gradients of `first` for repeat_step.
  virtual void prepare_repeats(const subject::StepHeader& first,
                               const std::function<void(const Step&)>& warm_up) = 0;
  // Puts back what a step has used up. Call it before each repeat_step, outside the timed span.
  virtual void restore_gradients() {}
  virtual subject::StepTimes repeat_step() = 0;
  virtual optim::RankCost cost() = 0;
  // Set if the subject's memory is another process's.
  virtual std::optional<subject::MemoryUse> memory_elsewhere() { return std::nullopt; }

  const Case& test;
  const RunOptions& options;
  const comm::Group world;  // null for a case with no ranks
  suite::CasePlan plan;
  const RankSetup setup;              // its back end is null if the subject is not the library
  std::vector<std::string> warnings;  // about formats that the subject chose for itself

 protected:
  // What a rig drives its subject with.
  struct Driver {
    Driver(const Rig& rig, const subject::RunLayout& layout);
    subject::Workload workload() { return {weights, *gradients, baselines.get()}; }

    ThreadPool pool;
    const workload::Weights& weights;
    std::unique_ptr<workload::GradientSource> gradients;
    std::unique_ptr<subject::TrainingBaselines> baselines;
  };

  Rig(const Case& assembled, const RunOptions& how, comm::Group ranks, Purpose purpose);

  subject::RunLayout lay_out(std::vector<subject::TensorRecord> tensors) const;
  workload::NetworkOptions network_options() const;

  const Purpose purpose_;
  const subject::FaultHooks hooks_;
  const workload::Weights weights_;
  // The set-up's back end, as the subject gets it: behind the fault's hook, and counting bytes.
  std::shared_ptr<subject::MeteredBackend> backend_;
};

// The only place that assembles a case. `world` holds the ranks of a case that has any, and is
// otherwise null. It allocates no tensor yet. If the case cannot run here, it throws InputError or
// ResourceError, on all ranks alike. The case and the options must outlive the rig.
std::unique_ptr<Rig> make_rig(const Case& test, const RunOptions& options, const comm::Group& world,
                              Purpose purpose = Purpose::judging);

}  // namespace optbench::run
