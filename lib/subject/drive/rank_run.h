#pragma once

#include "lib/subject/drive/live_run.h"
#include "lib/subject/judged_state.h"

namespace optbench::subject {

// Drives one rank, and hands out the steps of the pieces that it judges. The workload's gradients
// are the one-rank run's, so the reference is spread over the ranks.
class RankRun final : public LiveRun {
 public:
  // `own_network` computes this rank's share of a trained workload, and is otherwise null.
  RankRun(const RunLayout& layout, RunSettings recipe, const Workload& workload,
          RankSubject& subject, const Holdings& holdings, JudgedState& judged,
          workload::GradientSource* own_network, ThreadPool& pool);

  // Has another subject take the current step too, on the one-rank run's leaves.
  StepReport step_beside(const StepHeader& header, RankSubject& other) {
    return other.step(header, recipe_, workload_.gradients, pool_);
  }

 private:
  void take_step(StepHeader& header) override;
  // Gives this rank's share of the loss.
  double prepare_networks(int64_t iteration);

  RankSubject& subject_;
  JudgedState& judged_;
  GatheredState gathered_;
  workload::GradientSource* own_network_;
};

}  // namespace optbench::subject
