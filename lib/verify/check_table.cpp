#include "lib/verify/check_table.h"

#include <algorithm>
#include <array>

#include "lib/verify/checks/rounding_check.h"
#include "lib/verify/checks/trace/job_checks.h"
#include "lib/verify/verifier.h"

namespace optbench::verify {

// Each is defined beside its check, in checks/.
MakeCheck add_reference_check, add_fp32_check, add_step_check, add_rounding_check, add_drift_check,
    add_grad_norm_check, add_loss_check, add_convergence_check, add_resume_check,
    add_topology_check, add_replicas_check, add_settings_check, add_movement_check;

namespace {

using Run = const RunFacts&;
using enum CheckKind;
using enum Question;
using enum CheckColumn::Shows;

constexpr bool kMoot = true;
bool always(Run /*run*/) { return true; }

// clang-format off
constexpr std::array kCheckTable = std::to_array<CheckSpec>({
    // A trace promises nothing, but --reference can ask whether it has the reference's bits.
    {"reference", {"ref", 5}, "the reference's bits", bitwise, update, &add_reference_check,
     [](Run run) {
       return run.promises.reference_bits || run.is_recorded
                  ? "" : "a subject that promises the reference's bits";
     }, kMoot},
    {"fp32", {"fp32", 5}, "FP32's bits", bitwise, update, &add_fp32_check,
     [](Run run) {
       if (!run.promises.reference_bits) return "a subject that promises the reference's bits";
       if (run.is_low_memory) return "a run without --low-memory";
       return run.has_exact_loss_scale && std::ranges::all_of(run.storages, &should_equal_fp32)
                  ? "" : "fp32 gradients and lossless state";
     }, kMoot},
    // Without the reference's bits, `topology` compares only gradients, and must not pass alone.
    {"step", {"step", 6, excess}, "update", bound, update, &add_step_check,
     nullptr, !kMoot, [](Run run) { return run.is_distributed && !run.promises.reference_bits; }},
    {"rounding", {"noise", 5}, "rounding noise", tolerance, other, &add_rounding_check,
     [](Run run) {
       return run.is_recorded || std::ranges::any_of(run.storages, &has_judged_noise)
                  ? "" : "stochastic rounding to an unscaled format";
     }, kMoot},
    {"drift", {"drift", 8, number}, "drift", tolerance, precision, &add_drift_check,
     [](Run run) { return run.is_recorded ? "a live run" : ""; }},
    {"gradient", {}, "gradients", bound, other, &add_gradient_check, nullptr, kMoot, &always},
    {"model", {}, "the model's weights", bitwise, other, &add_model_check, nullptr, kMoot, &always},
    // A subject with its own norm has its update judged with that norm, which must then be right.
    {"grad_norm", {"norm", 4}, "gradient norm", tolerance, other, &add_grad_norm_check,
     nullptr, !kMoot, [](Run run) { return run.promises.own_norm; }},
    {"loss", {"loss", 4}, "first loss", tolerance, other, &add_loss_check,
     [](Run run) { return run.is_trained ? "" : "--grads backprop"; }},
    {"convergence", {"gap", 7, percentage}, "convergence", tolerance, precision,
     &add_convergence_check,
     [](Run run) {
       return run.is_trained && run.has_loss_gap_limit ? "" : "--grads backprop and --max-loss-gap";
     }},
    {"resume", {"resume", 6}, "continuity of the state", bitwise, other, &add_resume_check,
     [](Run run) {
       return run.has_checkpoint
                  ? "" : "two steps and a --checkpoint, which auto omits past 2^24 elements";
     }},
    // Under a summation bound, the other checks take the subject's reduced gradient on trust.
    {"topology", {"topo", 5, excess}, "topology", bitwise, update, &add_topology_check,
     [](Run run) { return run.is_distributed ? "" : "several ranks or --use-distributed-optimizer"; },
     kMoot, [](Run run) { return run.has_summation_bound; }},
    {"replicas", {"repl", 5}, "replicas", bitwise, other, &add_replicas_check,
     [](Run run) { return run.has_several_ranks ? "" : "ranks that hold the same values"; }, kMoot},
    {"settings", {}, "settings", bitwise, other, &add_settings_check, nullptr, kMoot, &always},
    {"finite", {}, "finite", bitwise, other, &add_divergence_check, nullptr, kMoot, &always},
    {"movement", {}, "movement", bitwise, progress, &add_movement_check, nullptr, kMoot, &always},
    // A checkpoint has no steps to observe, so checkpoint/health.h makes these.
    {"state", {}, "that no state is missing"},
    {"counts", {}, "the counts of steps"},
    {"moments", {}, "that the moments are possible", bound, update},
});
// clang-format on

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
