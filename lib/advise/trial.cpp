#include "lib/advise/trial.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>
#include <set>

#include "lib/core/text.h"
#include "lib/run/drift_probe.h"
#include "lib/run/drift_verdict.h"

namespace optbench::advise {
namespace {

// The elements of a probe of up to 1,024 steps, and its elements times its steps at most. Some
// 2^27 of those take one core a second.
constexpr int64_t kQuickElements = int64_t{1} << 13;
constexpr int64_t kQuickWork = int64_t{1} << 25;
constexpr int64_t kThoroughElements = int64_t{1} << 16;
constexpr int64_t kThoroughWork = int64_t{1} << 27;

// How many times smaller the block's smallest gradients are than its largest, which set its scale.
double range_of(const SampledBlock& block) {
  std::vector<double> squares(kBlock);
  const std::vector<float>& values = block.recorded.empty() ? block.deviation : block.recorded;
  for (size_t i = 0; i < values.size(); ++i)
    squares[i % kBlock] += static_cast<double>(values[i]) * values[i];
  std::erase(squares, 0.0);
  if (squares.empty()) return 1;
  const auto [least, most] = std::ranges::minmax(squares);
  return std::sqrt(most / least);
}

double weight_of(const SampledBlock& block) {
  return std::inner_product(block.weights.begin(), block.weights.end(), block.weights.begin(), 0.0);
}

// An even spread of `count` blocks. With `hardness`, one in eight of them gives way to the hardest.
std::vector<const SampledBlock*> chosen_blocks(const Family& family, size_t count,
                                               double (*hardness)(const SampledBlock&)) {
  const size_t all = family.blocks.size();
  count = std::min(count, all);
  const size_t hard = hardness == nullptr || count == all ? 0 : (count + 7) / 8;
  std::set<size_t> chosen;
  std::vector<std::pair<double, size_t>> hardest_first;
  for (size_t index = 0; hard > 0 && index < all; ++index)
    hardest_first.emplace_back(-hardness(family.blocks[index]), index);
  std::ranges::sort(hardest_first);
  for (size_t turn = 0; turn < hard; ++turn) chosen.insert(hardest_first[turn].second);
  for (size_t turn = 0; turn < count - hard; ++turn)
    chosen.insert((2 * turn + 1) * all / (2 * (count - hard)));
  std::vector<const SampledBlock*> blocks;
  blocks.reserve(chosen.size());
  for (const size_t index : chosen) blocks.push_back(&family.blocks[index]);
  return blocks;
}

workload::TensorSpec probe_tensor(size_t position, const Family& family,
                                  const std::vector<const SampledBlock*>& blocks) {
  workload::TensorSpec tensor{fmt::format("{}.", position), {std::ssize(blocks), kBlock}};
  if (family.is_vectors) tensor.shape = {std::ssize(blocks) * kBlock};
  if (!family.has_own_weights) return tensor;
  tensor.read = [blocks](int64_t first, std::span<float> values) {
    for (float& value : values) {
      value = blocks[static_cast<size_t>(first / kBlock)]->weights[first % kBlock];
      ++first;
    }
  };
  return tensor;
}

suite::Case probe_for(const Job& job, const Trial& trial, int64_t steps, int64_t elements) {
  suite::Case probe;
  probe.values = job.values;
  probe.steps = steps;
  suite::CaseConfig& config = probe.config = job.config_with(trial.formats);
  const bool has_lossy_weights = run::has_lossy_weights(config);
  // Neither changes what the state loses, and the gradients of a trace are clipped already.
  config.fp8_param_gather = false;
  config.clip_grad = 0;
  config.checks.names = {"drift"};
  config.backend = "cpu";
  config.threads = 1;
  if (trial.decays_lr) config.schedule.schedule.style = LrStyle::linear;

  ProbeBlocks blocks;
  workload::Model model;
  config.rule_choices.clear();
  const auto count = static_cast<size_t>(elements / kBlock) / trial.families.size();
  const auto hardness = has_lossy_weights && trial.decays_lr ? &weight_of : &range_of;
  for (const size_t index : trial.families) {
    const Family& family = job.families[index];
    blocks.push_back(
        chosen_blocks(family, std::max<size_t>(count, 1), trial.is_thorough ? hardness : nullptr));
    model.tensors.push_back(probe_tensor(index, family, blocks.back()));
    config.rule_choices.push_back(
        {NamePattern(model.tensors.back().name, "startswith"), family.rule});
  }
  // The first rule must be one that the probe has a tensor for, which Muon never is.
  config.rule_fields[config.hyperparameters.algorithm] = config.hyperparameters;
  Hyperparameters& settings = config.hyperparameters =
      config.settings_of(config.rule_choices.front().algorithm);
  if (!std::ranges::all_of(config.algorithms(), &has_kernel)) config.subject = "scalar";
  // The moments' error does not depend on the rate, but fp32 weights lose the updates of a tiny
  // one.
  constexpr double kLeastLr = 1e-4;
  settings.lr = has_lossy_weights ? job.lr : std::max(job.lr, kLeastLr);
  // The decay is part of the update, and so would make every error look smaller.
  if (trial.course == Course::wandering) settings.weight_decay = 0;

  probe.model = std::make_shared<workload::Model>(std::move(model));
  probe.make_gradients = [blocks, course = trial.course, steps, seed = config.seed] {
    return std::make_unique<StandInGradients>(blocks, course, steps, seed);
  };
  return probe;
}

// The one cause that explains most. A second moment that is lost throws its weight far, so even a
// tiny share of underflow explains a large error; under a small one, it hit only idle elements.
std::string main_cause(const verify::DriftMetrics& metrics, bool is_stochastic) {
  const auto share = [](double part) { return fmt::format("{:.2g}%", std::min(100 * part, 99.0)); };
  for (const auto& [state, causes] : metrics.causes) {
    const double bias = causes.bias.value_or(0);
    if (causes.saturated > 0) return fmt::format("{} overflows", state);
    if (!causes.bias && !is_stochastic && causes.stalled > 0.01)
      return fmt::format("{} of updates are lost", share(causes.stalled));
    if (!state.ends_with("_sq")) continue;
    if (causes.underflowed > 0 && metrics.update_error > 0.5)
      return fmt::format("{} underflows", state);
    if (!is_stochastic && std::fabs(bias) >= metrics.update_error / 2)
      return fmt::format("{} {}", state, bias > 0 ? "stalls" : "is rounded down");
  }
  return "rounding adds up";
}

}  // namespace

TrialResult run_trial(const Job& job, const Trial& trial) {
  const int64_t most = trial.is_thorough ? kThoroughElements : kQuickElements;
  const int64_t work = trial.is_thorough ? kThoroughWork : kQuickWork;
  TrialResult result{std::vector<FamilyError>(job.families.size())};
  const run::RunOptions options;
  const auto run_for = [&](int64_t steps) {
    const suite::Case probe = probe_for(job, trial, steps, std::min(most, work / steps));
    const verify::DriftRun run = run::run_probe(probe, options, [](int64_t, double) {});
    result.elements = std::max(result.elements, run.elements);
    // A tensor that the check could not compare has shown nothing.
    for (const size_t index : trial.families) {
      const auto found = std::ranges::find(run.drift.tensors, fmt::format("{}.", index),
                                           [](const auto& tensor) { return tensor.first; });
      FamilyError error{std::numeric_limits<double>::infinity(), "the weights are not finite"};
      if (found != run.drift.tensors.end() && !std::isnan(found->second.update_error))
        error = {found->second.update_error,
                 main_cause(found->second,
                            probe.config.precision.state.rounding == Rounding::stochastic)};
      if (error.update_error > result.errors[index].update_error) result.errors[index] = error;
    }
    return run.drift.next_steps;
  };
  const int64_t longer = run_for(job.steps);
  if (trial.is_thorough && longer > 0) result.has_settled = run_for(longer) == 0;
  return result;
}

}  // namespace optbench::advise
