#include "lib/verify/check_table.h"

#include <algorithm>
#include <array>

#include "lib/verify/checks/convergence_check.h"
#include "lib/verify/checks/drift_check.h"
#include "lib/verify/checks/first_step_checks.h"
#include "lib/verify/checks/fp32_check.h"
#include "lib/verify/checks/movement_check.h"
#include "lib/verify/checks/own_norm_check.h"
#include "lib/verify/checks/reference_check.h"
#include "lib/verify/checks/replicas_check.h"
#include "lib/verify/checks/reshard_check.h"
#include "lib/verify/checks/resume_check.h"
#include "lib/verify/checks/rounding_check.h"
#include "lib/verify/checks/settings_check.h"
#include "lib/verify/checks/step_check.h"
#include "lib/verify/checks/topology_check.h"
#include "lib/verify/checks/trace/block_check.h"
#include "lib/verify/checks/trace/continuity_check.h"
#include "lib/verify/checks/trace/divergence_check.h"
#include "lib/verify/checks/trace/lost_update_check.h"
#include "lib/verify/checks/trace/stall_check.h"
#include "lib/verify/checks/trace/trace_norm_check.h"
#include "lib/verify/checks/trace/trace_replicas_check.h"
#include "lib/verify/verifier.h"

namespace optbench::verify {
namespace {

using Shows = CheckColumn::Shows;

std::string_view needs(bool has_it, std::string_view what) { return has_it ? "" : what; }
bool always(const RunFacts& /*run*/) { return true; }

constexpr std::array kCheckTable{
    CheckSpec{.name = "reference",
              .column = {"ref", 5},
              .meaning = "the reference's bits",
              .question = Question::update,
              // A trace promises nothing, but --reference can ask whether it has those bits.
              .why_not =
                  [](const RunFacts& run) {
                    return needs(run.promises.reference_bits || run.is_recorded,
                                 "a subject that promises the reference's bits");
                  },
              .is_moot_elsewhere = true,
              .make =
                  [](CheckSet& set) {
                    set.add(make_reference_check(set.layout, set.cast, set.from_reference, true));
                  }},
    CheckSpec{
        .name = "fp32",
        .column = {"fp32", 5},
        .meaning = "FP32's bits",
        .question = Question::update,
        .why_not =
            [](const RunFacts& run) {
              if (!run.promises.reference_bits || run.is_low_memory)
                return std::string_view("--subject optbench, without --low-memory");
              return needs(
                  run.has_exact_loss_scale && std::ranges::all_of(run.storages, &should_equal_fp32),
                  "fp32 gradients and lossless state");
            },
        .is_moot_elsewhere = true,
        .make =
            [](CheckSet& set) { set.add(make_fp32_check(set.layout, set.fp32_run(), set.cast)); }},
    CheckSpec{.name = "step",
              .column = {"step", 6, Shows::excess},
              .meaning = "update",
              .kind = CheckKind::bound,
              .question = Question::update,
              .make =
                  [](CheckSet& set) {
                    set.add(make_step_check(set.layout, set.cast));
                    set.add_for_job(&make_block_check);
                  }},
    CheckSpec{.name = "rounding",
              .column = {"noise", 5},
              .meaning = "rounding noise",
              .kind = CheckKind::tolerance,
              .why_not =
                  [](const RunFacts& run) {
                    const auto is_noisy = [](const Storage& storage) {
                      return has_judged_noise(storage);
                    };
                    return needs(run.is_recorded || std::ranges::any_of(run.storages, is_noisy),
                                 "stochastic rounding to an unscaled format");
                  },
              .is_moot_elsewhere = true,
              .make = [](CheckSet& set) { set.add(make_rounding_check(set.layout)); }},
    CheckSpec{.name = "drift",
              .column = {"drift", 8, Shows::number},
              .meaning = "drift",
              .kind = CheckKind::tolerance,
              .question = Question::precision,
              .why_not = [](const RunFacts& run) { return needs(!run.is_recorded, "a live run"); },
              .make =
                  [](CheckSet& set) {
                    // With no room for the FP32 run, the runner judges drift on a probe alone.
                    if (!set.inputs.facts.is_low_memory)
                      set.add(
                          make_drift_check(set.layout, set.fp32_run(), set.selection.max_drift));
                  }},
    CheckSpec{.name = "grad_norm",
              .column = {"norm", 4},
              .meaning = "gradient norm",
              .kind = CheckKind::tolerance,
              // Such a subject's update is judged with the norm that it reports.
              .is_required = [](const RunFacts& run) { return run.promises.own_norm; },
              .make =
                  [](CheckSet& set) {
                    if (set.layout.is_recorded) return set.add_for_job(&make_trace_norm_check);
                    set.add(set.layout.promises.own_norm ? make_own_norm_check(set.layout)
                                                         : make_grad_norm_check());
                  }},
    CheckSpec{
        .name = "loss",
        .column = {"loss", 4},
        .meaning = "first loss",
        .kind = CheckKind::tolerance,
        .why_not = [](const RunFacts& run) { return needs(run.is_trained, "--grads backprop"); },
        .make = [](CheckSet& set) { set.add(make_loss_check()); }},
    CheckSpec{.name = "convergence",
              .column = {"gap", 7, Shows::percentage},
              .meaning = "convergence",
              .kind = CheckKind::tolerance,
              .question = Question::precision,
              .why_not =
                  [](const RunFacts& run) {
                    return needs(run.is_trained && run.has_loss_gap_limit,
                                 "--grads backprop and --max-loss-gap");
                  },
              .make =
                  [](CheckSet& set) {
                    set.add(make_convergence_check(set.layout, set.selection.max_loss_gap));
                  }},
    CheckSpec{
        .name = "resume",
        .column = {"resume", 6},
        .meaning = "continuity of the state",
        .why_not =
            [](const RunFacts& run) {
              return needs(run.has_checkpoint,
                           "two steps and a --checkpoint, which auto omits past 2^24 elements");
            },
        .make =
            [](CheckSet& set) {
              if (set.layout.is_recorded) return set.add_for_job(&make_continuity_check);
              const LiveRanks* ranks = set.inputs.ranks;
              set.add(ranks == nullptr ? make_resume_check(set.layout)
                                       : make_reshard_check(ranks->run, ranks->holdings,
                                                            ranks->subject, ranks->resumption));
            }},
    CheckSpec{
        .name = "topology",
        .column = {"topo", 5, Shows::excess},
        .meaning = "topology",
        .question = Question::update,
        .why_not =
            [](const RunFacts& run) {
              return needs(run.is_distributed, "several ranks or --use-distributed-optimizer");
            },
        // Under a summation bound, the other checks take the subject's gradient on trust.
        .is_required = [](const RunFacts& run) { return run.has_summation_bound; },
        .is_moot_elsewhere = true,
        .make =
            [](CheckSet& set) {
              if (!set.runs("reference"))
                set.add(make_reference_check(set.layout, set.cast, set.from_reference, false));
              set.add(make_topology_check(set.layout, set.from_reference));
            }},
    CheckSpec{.name = "replicas",
              .column = {"repl", 5},
              .meaning = "replicas",
              .why_not =
                  [](const RunFacts& run) {
                    return needs(run.has_several_ranks, "ranks that hold the same values");
                  },
              .is_moot_elsewhere = true,
              .make =
                  [](CheckSet& set) {
                    if (const LiveRanks* ranks = set.inputs.ranks)
                      set.add(make_replicas_check(set.layout, ranks->holdings, ranks->subject));
                    if (set.inputs.job != nullptr)
                      set.add(make_trace_replicas_check(set.inputs.job->source));
                  }},
    CheckSpec{.name = "settings",
              .meaning = "settings",
              .is_required = &always,
              .make = [](CheckSet& set) { set.add(make_settings_check(set.source)); }},
    CheckSpec{.name = "finite",
              .meaning = "finite",
              .is_required = &always,
              .make = [](CheckSet& set) { set.add_for_job(&make_divergence_check); }},
    CheckSpec{.name = "movement",
              .meaning = "movement",
              .question = Question::progress,
              .is_required = &always,
              .make =
                  [](CheckSet& set) {
                    set.add_for_job(&make_stall_check);
                    set.add_for_job(&make_lost_update_check);
                    set.add(make_movement_check(set.layout));
                  }},
};

}  // namespace

std::string_view name_of(CheckKind kind) {
  constexpr std::array kNames{"bitwise", "bound", "tolerance"};
  return kNames.at(static_cast<size_t>(kind));
}

std::span<const CheckSpec> check_table() { return kCheckTable; }

std::vector<std::string> check_names() {
  std::vector<std::string> names;
  for (const CheckSpec& spec : kCheckTable) {
    if (spec.is_selectable()) names.emplace_back(spec.name);
  }
  return names;
}

size_t position_of(std::string_view name) {
  return static_cast<size_t>(std::ranges::find(kCheckTable, name, &CheckSpec::name) -
                             kCheckTable.begin());
}

const CheckSpec& check_named(std::string_view name) {
  static constexpr CheckSpec kUnknown{};
  return position_of(name) < kCheckTable.size() ? kCheckTable.at(position_of(name)) : kUnknown;
}

}  // namespace optbench::verify
