#include "lib/verify/trace_diff.h"

#include <fmt/format.h>

#include <cmath>

#include "lib/core/group_json.h"
#include "lib/core/text.h"
#include "lib/verify/saved_comparison.h"
#include "lib/verify/verifier.h"

namespace optbench::verify {
namespace {

using subject::SavedArray;
using subject::Trace;
using subject::TraceFile;
using Kind = TraceDifference::Kind;

// Within a step, what comes first explains what follows.
enum class Stage : uint8_t { settings, start, gradient, scale, result, equal };

std::optional<CheckResult> failed_step_check(const Trace& trace, ThreadPool& pool) {
  RecordedJob job(trace, pool);
  const Findings findings = verify(job.source, job.selection, {.job = &job});
  const CheckResult* step = findings.find("step");
  return step != nullptr && step->has_failed() ? std::optional(*step) : std::nullopt;
}

// Compares one iteration, rank with rank.
class StepComparison {
 public:
  StepComparison(const Trace& one, const Trace& other, ThreadPool& pool)
      : one_(one), other_(other), pool_(pool) {}

  void add(const TraceFile& a, const TraceFile& b) {
    for (const subject::TensorRecord& tensor : a.tensors)
      seen[tensor.name].in_first |= tensor.extent->saved() > 0;
    for (size_t here = 0; here < b.tensors.size(); ++here) {
      const std::string& name = b.tensors[here].name;
      Seen& state = seen[name];
      state.in_second |= b.extent(here).saved() > 0;
      const std::optional<size_t> there = a.find(name);
      if (!there || overlaps(a.extent(*there), b.extent(here)).empty()) continue;
      // Such a shard's elements are known only against the same shard's.
      const size_t unplaced = one_.unplaced.count(name) + other_.unplaced.count(name);
      if (unplaced == 1 || (unplaced == 2 && a.extent(*there).offset() != b.extent(here).offset()))
        continue;
      const bool is_private =
          one_.private_tensors.contains(name) || other_.private_tensors.contains(name);
      if (is_private && (a.header.rank != b.header.rank || a.world_size != b.world_size)) continue;
      state.is_compared = true;
      compare_settings(a, *there, b, here);
      compare_arrays(a, *there, b, here);
    }
  }

  struct Seen {
    bool in_first = false;
    bool in_second = false;
    bool is_compared = false;
  };

  std::map<std::string, Seen> seen;
  Stage stage = Stage::equal;
  Failure first;
  std::string words;
  int64_t compared = 0;

 private:
  void keep(Stage found, const Failure& failure, std::string text) {
    if (found >= stage) return;
    stage = found;
    first = failure;
    words = std::move(text);
  }

  void compare_settings(const TraceFile& a, size_t there, const TraceFile& b, size_t here) {
    const auto compare = [&](Stage found, const std::string& what, const Json& x, const Json& y) {
      if (x == y) return;
      const auto number = [](const Json& value) {
        return value.is_number() ? value.get<double>() : std::nan("");
      };
      keep(found, failure_of_step(b.header, what, number(x), number(y)),
           fmt::format("for {}, {} is {} in the first and {} in the second", b.tensors[here].name,
                       what, x.dump(), y.dump()));
    };
    compare(Stage::settings, "skipped", a.header.skipped, b.header.skipped);
    compare(Stage::settings, "whether it has a gradient", !a.tensors[there].frozen,
            !b.tensors[here].frozen);
    if (!a.header.updates(there) || !b.header.updates(here)) return;
    compare(Stage::settings, "step", a.header.steps[there], b.header.steps[here]);
    const Json x = to_json(a.header.groups[a.tensors[there].group]);
    const Json y = to_json(b.header.groups[b.tensors[here].group]);
    compare(Stage::settings, "optimizer", x["optimizer"], y["optimizer"]);
    for (auto entry = x.begin(); entry != x.end(); ++entry)
      compare(Stage::settings, entry.key(), *entry, y.value(entry.key(), Json()));
    compare(Stage::settings, "variants", a.header.variants.declared(),
            b.header.variants.declared());
    compare(Stage::scale, "grad_scale", a.header.grad_scale, b.header.grad_scale);
  }

  void compare_arrays(const TraceFile& a, size_t there, const TraceFile& b, size_t here) {
    const auto compare = [&](Stage found, SavedArray array, const std::string& state) {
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
      compare(Stage::start, SavedArray::before(slot), fmt::format("initial {}", name_of(slot)));
      compare(Stage::result, SavedArray::after(slot), std::string(name_of(slot)));
    }
  }

  const Trace& one_;
  const Trace& other_;
  ThreadPool& pool_;
};

void explain(const StepComparison& step, const std::array<const Trace*, 2>& traces,
             ThreadPool& pool, TraceDifference& result) {
  constexpr std::array kNames{"the first", "the second"};
  constexpr std::array kStages{"the settings differ", "the step starts from another state",
                               "the gradients differ", "the gradients are scaled differently"};
  result.first = step.first;
  result.kind = step.stage == Stage::result ? Kind::rounding : Kind::inputs;
  result.explanation =
      result.kind == Kind::inputs
          ? fmt::format("{}: {}", kStages.at(static_cast<size_t>(step.stage)), step.words)
          : fmt::format("the inputs are equal, and {}", step.words);
  for (size_t side = 0; side < traces.size(); ++side) {
    // A difference is placed by the second trace's numbers.
    const int64_t iteration =
        step.first.step - traces[1]->numbering_offset() + traces.at(side)->numbering_offset();
    const std::optional<CheckResult> here =
        step.stage == Stage::result ? failed_step_check(traces.at(side)->only(iteration), pool)
                                    : std::nullopt;
    const std::optional<CheckResult> anywhere = failed_step_check(*traces.at(side), pool);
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

}  // namespace

std::string_view name_of(Kind kind) {
  constexpr std::array kNames{"none", "inputs", "rounding", "mathematics"};
  return kNames.at(static_cast<size_t>(kind));
}

TraceDifference diff_traces(const Trace& first, const Trace& second, ThreadPool& pool) {
  TraceDifference result;
  std::set<std::string> uncompared;
  int64_t shared = 0;
  for (const auto& [iteration, ranks] : first.files()) {
    const int64_t there = iteration - first.numbering_offset() + second.numbering_offset();
    if (!second.files().contains(there)) continue;
    ++shared;
    if (result.first) continue;
    StepComparison step(first, second, pool);
    for (const auto& own : ranks) {
      const std::shared_ptr<const TraceFile> file = first.open(iteration, own.first);
      for (const auto& other : second.files().at(there))
        step.add(*file, *second.open(there, other.first));
    }
    ++result.steps;
    result.compared += step.compared;
    for (const auto& [name, seen] : step.seen) {
      if (!seen.is_compared && (seen.in_first || seen.in_second)) uncompared.insert(name);
    }
    if (step.stage != Stage::equal) explain(step, {&first, &second}, pool, result);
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
    if (trace->missing_ranks().empty()) continue;
    result.warnings.push_back(
        fmt::format("{}: {}", trace->place().string(), trace->missing_ranks()));
    result.is_complete = false;
  }
  return result;
}

}  // namespace optbench::verify
