// torchtune's YAML. Its `optimizer` section is a PyTorch class and that class's arguments.
#include "lib/import/frameworks.h"

namespace optbench::importer {

void draft_from_torchtune(Draft& draft) {
  Settings& settings = draft.settings;
  if (settings.at("optimizer._component_") == nullptr)
    throw InputError("it is torchtune's, and has no optimizer");
  settings.look_in({});
  settings.define({{"optimizer", "optimizer._component_"},
                   {"lr", "optimizer.lr", "0.001"},
                   {"adam_beta1", "optimizer.betas.0"},
                   {"adam_beta2", "optimizer.betas.1"},
                   {"adam_eps", "optimizer.eps"},
                   {"amsgrad", "optimizer.amsgrad"},
                   {"maximize", "optimizer.maximize"},
                   {"decoupled_weight_decay", "optimizer.decoupled_weight_decay"},
                   {"lion_beta1", "optimizer.betas.0"},
                   {"lion_beta2", "optimizer.betas.1"},
                   {"sgd_momentum", "optimizer.momentum"},
                   {"sgd_dampening", "optimizer.dampening"},
                   {"sgd_nesterov", "optimizer.nesterov"},
                   {"clip_grad", "clip_grad_norm"},
                   {"scheduler_name", "lr_scheduler._component_"},
                   {"lr_warmup_iters", "lr_scheduler.num_warmup_steps"},
                   {"epochs", "epochs"},
                   {"steps_per_epoch", "max_steps_per_epoch"},
                   {"params_dtype", "dtype"},
                   {"tp", "tensor_parallel_dim"},
                   {"cp", "context_parallel_dim"}});
  const bool is_adamw = settings.word("optimizer", "").find("adamw") != std::string::npos;
  settings.define({{"weight_decay", "optimizer.weight_decay", is_adamw ? "0.01" : "0"}});
  static const KeyRules rules{
      {R"(^optimizer\.(?:fused|foreach|capturable)|^optimizer_in_bwd|^profiler)", kHarmless},
      {R"(^model\._component_)", Effect::tensors, "frozen_params",
       // Any builder whose name does not start with lora_, qlora_ or the like.
       R"((.*\.)?([^.lq][^.]*|l[^.o][^.]*|q[^.l][^.]*))"},
      {R"(^model\.(?:(?:apply_)?lora_[^.]*)|^checkpointer)", kHarmless},
      {R"(^lr_scheduler\.num_cycles)", Effect::schedule, "lr_decay_style", R"(0\.5)"},
      {"^fsdp_cpu_offload", Effect::state},
      {"^data_parallel_replicate_dim", Effect::layout, "", "1"}};
  draft.key_rules.push_back(&rules);
  take_pytorch_optimizer(draft);
  take_pytorch_clipping(draft);
  if (settings.word("scheduler_name", "").ends_with(".get_cosine_schedule_with_warmup")) {
    settings.imply_from("lr_decay_style", "cosine", "scheduler_name");
  } else {
    draft.leave_if_on("scheduler_name", Effect::schedule, "lr_decay_style");
  }
  if (const std::optional<double> steps = settings.real("steps_per_epoch"))
    settings.imply_from("train_iters", number_text(*steps * settings.real("epochs").value_or(1)),
                        "steps_per_epoch");
  take_pytorch_schedule(draft);
  take_pytorch_formats(draft);
  for (const char* axis : {"tp", "cp"}) draft.take_field(axis);
}

}  // namespace optbench::importer
