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

// Only optbench's own optimizer promises exact bits, so the user's code is not at fault.
constexpr std::string_view kOwnKernelRemedy =
    "optbench's own kernel must give these bits on every machine, so this is a fault of optbench, "
    "its compiler or this hardware. See whether the case also fails with --backend cpu --isa "
    "scalar, and report both results.";

constexpr std::string_view kLayoutRemedy =
    "run the same layout with --comm threads --backend cpu. If that passes, the fault is in the "
    "communicator, the network or a device: begin with the rank that is named above.";

// clang-format off
constexpr std::array kCheckTable = std::to_array<CheckSpec>({
    // A trace promises nothing, but --reference can ask whether it has the reference's bits.
    {"reference", {"ref", 5, "the same bits as a plain reference"}, "the reference's bits",
     {.for_run = kOwnKernelRemedy,
      .for_trace = "an optimizer can be right and still round in another order. Leave out "
                   "--reference, unless your kernel promises optbench's order of operations."},
     bitwise, update, &add_reference_check,
     [](Run run) {
       return run.promises.reference_bits || run.is_recorded
                  ? "" : "a subject that promises the reference's bits";
     }, kMoot},
    {"fp32", {"fp32", 5, "the same bits as an all-FP32 run"}, "FP32's bits",
     {.for_run = kOwnKernelRemedy},
     bitwise, update, &add_fp32_check,
     [](Run run) {
       if (!run.promises.reference_bits) return "a subject that promises the reference's bits";
       if (run.is_low_memory) return "a run without --low-memory";
       return run.has_exact_loss_scale && std::ranges::all_of(run.storages, &should_equal_fp32)
                  ? "" : "fp32 gradients and lossless state";
     }, kMoot},
    // Without the reference's bits, `topology` compares only gradients, and must not pass alone.
    {"step", {"update", 6, "the step check: within rounding of FP64", excess}, "update",
     {.for_run = "compare the optimizer's update with its formula, at the state that is named "
                 "above. To narrow it down, run one small tensor (--model 64), and try "
                 "--weight-decay 0 and --clip-grad 0 in turn.",
      .for_trace = "the optimizer does not apply the formula that its param_groups declare. Look "
                   "at its step(), at options such as fused and foreach, and at any hook that "
                   "changes weights or settings. optbench run --subject FILE.py:FUNCTION tests "
                   "it alone."},
     bound, update, &add_step_check,
     nullptr, !kMoot, [](Run run) { return run.is_distributed && !run.promises.reference_bits; }},
    {"rounding", {"noise", 5, "stochastic rounding is unbiased"}, "rounding noise",
     {.for_run = "look at the random bits of the stochastic rounding. Each element, tensor and "
                 "step needs fresh ones, uniform over the bits that are dropped."},
     tolerance, other, &add_rounding_check,
     [](Run run) {
       return run.is_recorded || std::ranges::any_of(run.storages, &has_judged_noise)
                  ? "" : "stochastic rounding to an unscaled format";
     }, kMoot},
    {"drift", {"drift", 8, "update error against an all-FP32 run", number}, "drift",
     {.for_run = "give the state that is named above a wider format, or try --rounding "
                 "stochastic where it stalls and --state-block 32 where it underflows. optbench "
                 "advise finds the cheapest safe formats, from your job's trace, checkpoint or "
                 "settings."},
     tolerance, precision, &add_drift_check,
     [](Run run) { return run.is_recorded ? "a live run" : ""; }},
    {"gradient", {}, "gradients",
     {.for_trace = "look at what the job does between backward() and step(): the reduction over "
                   "ranks must follow the last backward pass, and a loss scale must be applied "
                   "once and divided out once."},
     bound, other, &add_gradient_check, nullptr, kMoot, &always},
    {"model", {}, "the model's weights",
     {.for_trace = "after each step(), the job must copy or gather the optimizer's weights into "
                   "the model. Look at that code, and keep step() outside any autocast block.",
      .for_checkpoint = "look at the code that saved or converted it: the weights and their "
                        "masters must be of the same step. Resume from an earlier checkpoint "
                        "that passes."},
     bitwise, other, &add_model_check, nullptr, kMoot, &always},
    // A subject with its own norm has its update judged with that norm, which must then be right.
    {"grad_norm", {"norm", 4, "the gradient norm is right"}, "gradient norm",
     {.for_run = "look at how the norm is summed: in fp32 or wider, over every tensor once, and "
                 "after the loss scale is divided out.",
      .for_trace = "look at the job's clipping. Its norm must count each parameter once, over "
                   "all ranks, after the loss scale is divided out, as by scaler.unscale_(); "
                   "and a step whose norm is not finite must be skipped."},
     tolerance, other, &add_grad_norm_check,
     nullptr, !kMoot, [](Run run) { return run.promises.own_norm; }},
    {"loss", {"loss", 4, "the first loss is the FP32 run's"}, "first loss",
     {.for_run = "the first loss comes before any update, so look at how the weights are "
                 "initialised and cast to their dtype."},
     tolerance, other, &add_loss_check,
     [](Run run) { return run.is_trained ? "" : "--grads backprop"; }},
    {"convergence", {"gap", 7, "share of the loss's fall that was lost", percentage}, "convergence",
     {.for_run = "the network learns less in these formats. Use wider ones, or raise "
                 "--max-loss-gap if you accept that loss."},
     tolerance, precision, &add_convergence_check,
     [](Run run) {
       return run.is_trained && run.has_loss_gap_limit ? "" : "--grads backprop and --max-loss-gap";
     }},
    {"resume", {"resume", 6, "the same bits after a save and a load"}, "continuity of the state",
     {.for_run = "look at the optimizer's state_dict() and load_state_dict(): every moment, "
                 "master, scale and count must come back, in the dtype that it had.",
      .for_trace = "look for code that changes the optimizer's state or weights between two "
                   "calls of step(), and at what the job loads when it restarts."},
     bitwise, other, &add_resume_check,
     [](Run run) {
       return run.has_checkpoint
                  ? "" : "two steps and a --checkpoint, which auto omits past 2^24 elements";
     }},
    // Under a summation bound, the other checks take the subject's reduced gradient on trust.
    {"topology", {"topo", 5, "the ranks give one rank's result", excess}, "topology",
     {.for_run = kLayoutRemedy},
     bitwise, update, &add_topology_check,
     [](Run run) { return run.is_distributed ? "" : "several ranks or --use-distributed-optimizer"; },
     kMoot, [](Run run) { return run.has_summation_bound; }},
    {"replicas", {"repl", 5, "ranks' copies of a value are equal"}, "replicas",
     {.for_run = kLayoutRemedy,
      .for_trace = "ranks that hold one tensor must start from the same weights, and get the "
                   "same gradient and settings. Look at their seeds, at the reduction of this "
                   "tensor's gradient, and at code that runs on only some ranks."},
     bitwise, other, &add_replicas_check,
     [](Run run) { return run.has_several_ranks ? "" : "ranks that hold the same values"; }, kMoot},
    {"settings", {}, "settings",
     {.for_run = "look at where the optimizer stores its arguments: its param_groups must keep "
                 "the values that it was given.",
      .for_trace = "look at the scheduler, and at any other code that writes to the optimizer's "
                   "param_groups. A schedule that runs past its last step is a common cause."},
     bitwise, other, &add_settings_check, nullptr, kMoot, &always},
    {"finite", {}, "finite state",
     {.for_trace = "look at the loss and the gradient norm just before that step. Lower the lr, "
                   "clip the gradient, and skip any step whose gradient is not finite.",
      .for_checkpoint = "do not resume from it. Check earlier checkpoints for the last that "
                        "passes, and restart from that one under optbench watch to see where it "
                        "diverges."},
     bitwise, other, &add_divergence_check, nullptr, kMoot, &always},
    {"movement", {}, "progress",
     {.for_run = "if the steps were skipped, lower the loss scale or give more --steps. If they "
                 "were applied, raise --lr or give the weights an fp32 master.",
      .for_trace = "check that the job calls step() on gradients that are finite and not zero, "
                   "with an lr above zero."},
     bitwise, progress, &add_movement_check, nullptr, kMoot, &always},
    // A checkpoint has no steps to observe, so checkpoint/health.h makes these.
    {"state", {}, "completeness of the state",
     {.for_checkpoint = "check that every rank finished saving, and that every file was copied. "
                        "If it was converted, compare it with its source by optbench diff."}},
    {"counts", {}, "step counts",
     {.for_checkpoint = "look at the job's last restart: it must load the optimizer, the "
                        "scheduler and the trainer's own count from one checkpoint."}},
    {"moments", {}, "range of the moments",
     {.for_checkpoint = "no training gives these moments, so look at the code that saved, "
                        "converted or last loaded them. optbench diff compares them with an "
                        "earlier checkpoint's."},
     bound, update},
});
// clang-format on

static_assert(std::ranges::all_of(kCheckTable,
                                  [](const CheckSpec& spec) {
                                    return spec.column.head.empty() == spec.column.legend.empty() &&
                                           !(spec.remedy.for_run.empty() &&
                                             spec.remedy.for_trace.empty() &&
                                             spec.remedy.for_checkpoint.empty());
                                  }),
              "a column needs a legend, and a check needs a remedy");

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
