#include "lib/subject/drive/rank_run.h"

#include <algorithm>
#include <limits>

namespace optbench::subject {

RankRun::RankRun(const RunLayout& layout, RunSettings recipe, const Workload& workload,
                 RankSubject& subject, const Holdings& holdings, JudgedState& judged,
                 workload::GradientSource* own_network, ThreadPool& pool)
    : LiveRun(layout, std::move(recipe), workload, judged, pool,
              std::bind_front(&JudgedState::read_gradient, &judged)),
      subject_(subject),
      judged_(judged),
      gathered_(*layout.peers, holdings, subject),
      own_network_(own_network) {}

double RankRun::prepare_networks(int64_t iteration) {
  // A trained model is small, so every rank replays the one-rank network on the logical weights.
  workload_.gradients.prepare(iteration, [&](size_t tensor, std::span<float> weights) {
    gathered_.read_state(tensor, Slot::param, 0, weights);
    const std::vector<float> own(weights.begin(),
                                 layout_.peers->rank() == 0 ? weights.end() : weights.begin());
    const std::vector<float> first =
        comm::gather_lists(*layout_.peers, "the network's weights", own).front();
    std::copy(first.begin(), first.end(), weights.begin());
  });
  if (own_network_ == nullptr) return 0;
  // NaN stands for what this rank does not hold, so that any use of it shows.
  const auto read_own = [&](size_t tensor, std::span<float> weights) {
    std::fill(weights.begin(), weights.end(), std::numeric_limits<float>::quiet_NaN());
    const TensorShard& shard = *subject_.shard(tensor);
    std::vector<float> values(static_cast<size_t>(shard.length()));
    subject_.read_shard(tensor, 0, values);
    shard.elements.for_each_run(std::span(values), [&](int64_t first, std::span<float> run) {
      std::copy(run.begin(), run.end(), weights.begin() + first);
    });
  };
  const double loss = own_network_->prepare(iteration, read_own).value();
  return subject_.topology().partition.mesh().index(comm::GroupKind::tp, layout_.peers->rank()) == 0
             ? loss
             : 0;
}

void RankRun::take_step(StepHeader& header) {
  struct Account {
    StepReport report;
    double loss;
  };
  const bool is_trained = workload_.gradients.is_trained();
  const double loss = is_trained ? prepare_networks(header.iteration) : 0;
  header.own_report = subject_.step(
      header, recipe_, own_network_ == nullptr ? workload_.gradients : *own_network_, pool_);
  const std::vector<Account> accounts =
      layout_.from_each_rank("the step's reports", Account{*header.own_report, loss});
  header.report = accounts.front().report;
  for (const Account& account : accounts) {
    if (is_trained) header.report.loss = header.report.loss.value_or(0) + account.loss;
  }
  if (!subject_.takes_part()) header.own_report.reset();
  judged_.refresh();
  for_each_gradient([&](const StepSlice& slice) { gradients_.count(slice); });
  header.norms = gradients_.collect_norms(header);
}

}  // namespace optbench::subject
