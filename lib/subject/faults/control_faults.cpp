// Faults around the kernel: in clipping, skipping, checkpoints and groups.
#include "lib/reference/norm.h"
#include "lib/reference/rounding.h"
#include "lib/subject/faults/fault.h"

namespace optbench::subject {
namespace {

using HostTensors = std::vector<HostSubject::Tensor>;

void clip_another_field(ScalarPlan& plan) {
  for (ScalarWork& work : plan.work)
    work.update.gradient_scale = static_cast<float>(1 / plan.settings.loss_scale);
}

void unscale_again(ScalarPlan& plan) {
  for (ScalarWork& work : plan.work)
    work.update.gradient_scale /= static_cast<float>(plan.settings.loss_scale);
}

void forward_flag_only_with_scale(ScalarPlan& plan) {
  if (plan.settings.loss_scale == 1) plan.applies = true;
}

void check_overflow_only_in_fp16(ScalarPlan& plan) {
  if (plan.work.front().record().storage.grad == DType::fp16) return;
  plan.applies = true;
  plan.report.skipped = false;
}

void report_success(ScalarPlan& plan) { plan.report.skipped = false; }

void clip_each_member(ScalarPlan& plan) {
  if (plan.work.empty()) return;
  const auto is_of_first = [first =
                                plan.work.front().update.values.algorithm](const ScalarWork& work) {
    return work.update.values.algorithm == first;
  };
  const auto middle = std::stable_partition(plan.work.begin(), plan.work.end(), is_of_first);
  for (const std::span<ScalarWork> member :
       {std::span(plan.work.begin(), middle), std::span(middle, plan.work.end())}) {
    const float norm = norm_of(member, plan.settings.loss_scale);
    for (ScalarWork& work : member)
      work.update.gradient_scale =
          reference::gradient_scale(norm, plan.settings.max_norm, plan.settings.loss_scale);
  }
}

void load_in_weights_dtype(HostTensors& tensors) {
  for (HostSubject::Tensor& tensor : tensors) {
    for (const Slot slot : kMoments)
      reference::round_nearest(tensor.record->storage.format(Slot::param).dtype,
                               tensor.state[slot]);
  }
}

void save_second_moment_in_fp16(HostTensors& tensors) {
  for (HostSubject::Tensor& tensor : tensors)
    reference::round_nearest(DType::fp16, tensor.state[Slot::exp_avg_sq]);
}

// A dummy step has zero gradients and a zero lr, so it changes only the step counts.
void take_a_dummy_step(HostTensors& tensors) {
  for (HostSubject::Tensor& tensor : tensors) ++tensor.updates;
}

void match_groups_without_lr(ScalarPlan& plan) {
  for (ScalarWork& work : plan.work) {
    for (const Hyperparameters& group : plan.settings.groups) {
      if (plan.is_resumed && group.weight_decay == work.update.values.weight_decay)
        work.update.values.lr = group.lr;
    }
  }
}

// The filter knows only LayerNorm (GPT-2's "ln_" weights), so each "norm.weight" is decayed.
void exempt_by_class(ScalarPlan& plan) {
  double decay = 0;
  for (const Hyperparameters& group : plan.settings.groups)
    decay = std::max(decay, group.weight_decay);
  for (ScalarWork& work : plan.work) {
    if (work.record().name.ends_with("norm.weight")) work.update.values.weight_decay = decay;
  }
}

void overwrite_the_multiplier(ScalarPlan& plan) {
  const double unscaled = plan.work.front().update.values.lr;
  for (ScalarWork& work : plan.work) work.update.values.lr = unscaled;
}

}  // namespace

std::vector<Fault> control_faults() {
  return {
      {"B22-clips-another-field",
       "the gradient that is clipped is not the one that is used",
       "NVIDIA/Megatron-LM#7074",
       "step",
       {.plan = &clip_another_field}},
      {"B23-unscaled-twice",
       "the kernel unscales what its caller already did",
       "pytorch/pytorch#94060",
       "step",
       {.plan = &unscale_again}},
      {"B24-flag-not-forwarded",
       "with no loss scale, the overflow flag misses the kernel",
       "pytorch/pytorch#95847",
       "step",
       {.plan = &forward_flag_only_with_scale}},
      {"B25-no-check-for-bf16",
       "bf16 gradients are not checked for overflow",
       "deepspeedai/DeepSpeed#8035",
       "step",
       {.plan = &check_overflow_only_in_fp16}},
      {"B26-skip-not-reported",
       "the kernel skips, and its wrapper reports success",
       "huggingface/accelerate#4242",
       "step",
       {.plan = &report_success}},
      {"B27-clipped-by-member",
       "chained optimizers each clip by their own norm",
       "NVIDIA/Megatron-LM#785",
       "step",
       {.plan = &clip_each_member}},
      {"B38-loaded-in-weights-dtype",
       "loading casts fp32 moments through the weights' dtype",
       "facebookresearch/fairseq2#212",
       "resume",
       {.resume = &load_in_weights_dtype}},
      {"B39-saved-in-fp16",
       "the second moment is saved in fp16",
       "ultralytics/ultralytics#24085",
       "resume",
       {.resume = &save_second_moment_in_fp16},
       {},
       Fault::Host::scalar,
       {Algorithm::adam}},
      {"B41-stale-masters",
       "loading the weights leaves the masters as they were",
       "NVIDIA/Megatron-LM#5071",
       "step",
       {.reloads_masters = false}},
      {"B42-dummy-step",
       "reading a fresh optimizer's state takes a dummy step",
       "pytorch/pytorch#164929",
       "step",
       {.start = &take_a_dummy_step},
       {},
       Fault::Host::scalar,
       {Algorithm::adam}},
      {"B43-groups-collide",
       "loading matches groups by a key that leaves out the lr",
       "NVIDIA/Megatron-LM#4705",
       "resume",
       {.plan = &match_groups_without_lr}},
      {"B44-norm-is-decayed",
       "the no-decay filter misses a custom norm",
       "huggingface/transformers#35927",
       "step",
       {.plan = &exempt_by_class}},
      {"B45-multiplier-overwritten",
       "an unscaled tensor resets the lr multiplier of those after it",
       "NVIDIA/Megatron-LM#882",
       "step",
       {.plan = &overwrite_the_multiplier}},
  };
}

}  // namespace optbench::subject
