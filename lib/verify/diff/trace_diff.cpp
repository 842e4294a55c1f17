#include "lib/verify/diff/trace_diff.h"

#include <fmt/format.h>

#include <cmath>

#include "lib/core/text.h"
#include "lib/verify/saved_comparison.h"
#include "lib/verify/verifier.h"

namespace optbench::verify {
namespace {

using subject::Trace;
using subject::TraceArray;
using subject::TraceFile;
using Kind = TraceDifference::Kind;

// Within a step, what comes first explains what follows. The norm comes last: it shows a factor
// that clipping has taken out of everything else.
enum class Stage : uint8_t { settings, start, gradient, scale, result, norm, equal };

Findings findings_in(const Trace& trace, ThreadPool& pool) {
  RecordedJob job(trace, pool);
  return verify(job.source, job.selection, {.job = &job});
}

std::optional<CheckResult> failed_step_check(const Findings& findings) {
  const CheckResult* step = findings.find("step");
  return step != nullptr && step->has_failed() ? std::optional(*step) : std::nullopt;
}

// Compares one iteration bit for bit, shard with shard.
class StepComparison {
 public:
  explicit StepComparison(ThreadPool& pool) : pool_(pool) {}

  void add(const ShardPair& shards) {
    const subject::StepHeader& a = shards.first.header;
    const subject::StepHeader& b = shards.second.header;
    has_other_layout = has_other_layout || shards.first.world_size != shards.second.world_size ||
                       shards.first_tensor().extent->shard_length() !=
                           shards.second_tensor().extent->shard_length();
    if (const std::optional<SettingPair> setting = differing_setting(shards))
      compare_setting(Stage::settings, *setting, shards);
    if (a.updates(shards.in_first) && b.updates(shards.in_second)) {
      compare_setting(Stage::scale, {"grad_scale", a.grad_scale, b.grad_scale}, shards);
      const std::optional<float> x = a.report.grad_norm;
      const std::optional<float> y = b.report.grad_norm;
      if (x && y && !same_bits(*x, *y)) compare_setting(Stage::norm, {"grad_norm", *x, *y}, shards);
    }
    compare_arrays(shards.first, shards.in_first, shards.second, shards.in_second);
  }

  Stage stage = Stage::equal;
  Failure first;
  std::string words;
  int64_t compared = 0;
  bool has_other_layout = false;

 private:
  void keep(Stage found, const Failure& failure, std::string text) {
    if (found >= stage) return;
    stage = found;
    first = failure;
    words = std::move(text);
  }

  void compare_setting(Stage found, const SettingPair& setting, const ShardPair& shards) {
    if (setting.first == setting.second) return;
    const auto number = [](const Json& value) {
      return value.is_number() ? value.get<double>() : std::nan("");
    };
    keep(found,
         failure_of_step(shards.second.header, setting.name, number(setting.first),
                         number(setting.second)),
         setting.text(shards.second_tensor().name));
  }

  void compare_arrays(const TraceFile& a, size_t there, const TraceFile& b, size_t here) {
    const auto compare = [&](Stage found, TraceArray array, const std::string& state) {
      if (found >= stage) return;
      const SavedDifference difference =
          compare_saved({a, there, array}, {b, here, array}, state, pool_);
      compared += difference.compared;
      if (difference.wrong == 0) return;
      keep(found, difference.first,
           fmt::format("{} of {} differs in {} of {}, by {:.2g} of its norm", state,
                       difference.first.tensor, with_commas(difference.wrong),
                       counted(difference.compared, "value"),
                       std::sqrt(difference.squared_error / difference.squared_expected)));
    };
    if (a.header.updates(there)) compare(Stage::gradient, {}, "grad");
    for (const Slot slot : kCausalOrder) {
      if (!a.tensors[there].storage.has(slot) && !b.tensors[here].storage.has(slot)) continue;
      compare(Stage::start, TraceArray::before(slot), fmt::format("initial {}", name_of(slot)));
      compare(Stage::result, TraceArray::after(slot), std::string(name_of(slot)));
    }
  }

  ThreadPool& pool_;
};

void explain(const StepComparison& step, const TracePair& pair,
             const std::array<Findings, 2>& checks, ThreadPool& pool, TraceDifference& result) {
  constexpr std::array kNames{"the first", "the second"};
  constexpr std::array kStages{"the settings differ",
                               "the step starts from another state",
                               "the gradients differ",
                               "the gradients are scaled differently",
                               "",
                               "the norms before clipping differ"};
  const std::array traces{&pair.first, &pair.second};
  result.first = step.first;
  result.kind = step.stage == Stage::result ? Kind::rounding : Kind::inputs;
  result.explanation =
      result.kind == Kind::inputs
          ? fmt::format("{}: {}", kStages.at(static_cast<size_t>(step.stage)), step.words)
          : fmt::format("the inputs are equal, and {}", step.words);
  for (size_t side = 0; side < traces.size(); ++side) {
    // A difference is placed by the second trace's numbers.
    const int64_t iteration = side == 0 ? pair.step_in_first(step.first.step) : step.first.step;
    const std::optional<CheckResult> here =
        step.stage == Stage::result
            ? failed_step_check(findings_in(traces.at(side)->only(iteration), pool))
            : std::nullopt;
    const std::optional<CheckResult> anywhere = failed_step_check(checks.at(side));
    if (here) {
      result.kind = Kind::mathematics;
      const bool began_here = anywhere && anywhere->failure.value().step == iteration;
      result.explanation += fmt::format("; {} is beyond the rounding bound: {}", kNames.at(side),
                                        (began_here ? anywhere : here)->cause);
    } else if (anywhere) {
      result.warnings.push_back(fmt::format("the mathematics of {} is wrong at step {}: {}",
                                            kNames.at(side), anywhere->failure.value().step,
                                            anywhere->cause));
    }
  }
  if (result.kind == Kind::rounding)
    result.explanation += "; both are within the rounding bound of their formats";
}

// `step` has the first difference in bits.
void judge_difference(const StepComparison& step, const TracePair& pair, ThreadPool& pool,
                      TraceDifference& result) {
  const std::array checks{findings_in(pair.first, pool), findings_in(pair.second, pool)};
  explain(step, pair, checks, pool, result);
  // Under one layout, equal inputs with other results show another optimizer's arithmetic.
  if (step.stage == Stage::settings || result.kind == Kind::mathematics ||
      (result.kind == Kind::rounding && !step.has_other_layout))
    return;
  Equivalence found = judge_equivalence(pair, checks, pool);
  // The same holds under another layout, if that never changes a gradient.
  const auto is_exact = [](const Equivalence::Step& own) { return own.distance == 0; };
  if (result.kind != Kind::rounding || !std::ranges::all_of(found.steps, is_exact))
    result.equivalence = std::move(found);
}

}  // namespace

std::string_view name_of(Kind kind) {
  constexpr std::array kNames{"none", "inputs", "rounding", "mathematics"};
  return kNames.at(static_cast<size_t>(kind));
}

std::string_view name_of(TraceDifference::Verdict verdict) {
  constexpr std::array kNames{"same", "equivalent", "different", "no verdict"};
  return kNames.at(static_cast<size_t>(verdict));
}

TraceDifference::Verdict TraceDifference::verdict() const {
  if (!first) return is_complete ? Verdict::same : Verdict::undecided;
  if (!equivalence || equivalence->verdict == Equivalence::Verdict::different)
    return Verdict::different;
  return is_complete && equivalence->verdict == Equivalence::Verdict::equivalent
             ? Verdict::equivalent
             : Verdict::undecided;
}

TraceDifference diff_traces(const Trace& first, const Trace& second, ThreadPool& pool) {
  TraceDifference result;
  std::set<std::string> uncompared;
  const TracePair pair{first, second};
  const std::vector<int64_t> steps = pair.shared_steps();
  const int64_t shared = std::ssize(steps);
  for (size_t index = 0; index < steps.size() && !result.first; ++index) {
    StepComparison step(pool);
    uncompared.merge(pair.visit(steps[index], [&](const ShardPair& shards) { step.add(shards); }));
    ++result.steps;
    result.compared += step.compared;
    if (step.stage != Stage::equal) judge_difference(step, pair, pool, result);
  }
  if (const std::optional<Equivalence>& found = result.equivalence) {
    uncompared.insert(found->unpaired.begin(), found->unpaired.end());
    if (found->verdict != Equivalence::Verdict::different)
      result.warnings.insert(result.warnings.end(), found->warnings.begin(), found->warnings.end());
  }
  if (!uncompared.empty())
    result.warnings.push_back(fmt::format(
        "{} not compared, such as {}: the traces share no element of them whose place is known",
        counted(std::ssize(uncompared), "tensor"), quote(*uncompared.begin())));
  if (const int64_t alone = std::ssize(first.files()) + std::ssize(second.files()) - 2 * shared;
      alone > 0)
    result.warnings.push_back(fmt::format("{} in only one of the traces", counted(alone, "step")));
  result.is_complete = uncompared.empty() && result.compared > 0;
  for (const Trace* trace : {&first, &second}) {
    if (std::error_code ignored; std::filesystem::exists(trace->place() / "optimizer-2", ignored))
      result.warnings.push_back(fmt::format(
          "{}: only its first optimizer is compared; the others are in its folders optimizer-N",
          trace->place().string()));
    if (trace->missing_ranks().empty()) continue;
    result.warnings.push_back(
        fmt::format("{}: {}", trace->place().string(), trace->missing_ranks()));
    result.is_complete = false;
  }
  return result;
}

}  // namespace optbench::verify
