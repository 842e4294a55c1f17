// torchtitan's TOML, with the defaults of its JobConfig.
#include <algorithm>
#include <cmath>

#include "lib/import/frameworks.h"

namespace optbench::importer {
namespace {

// Its lr warms up, stays at the peak, and decays over the last `decay_ratio` of the run.
void imply_torchtitan_schedule(Settings& settings) {
  std::string shape = settings.word("decay_type", "");
  if (shape == "sqrt") shape = "minus_sqrt";
  const double total = settings.real("train_iters").value_or(0);
  const double room = total - settings.real("lr_warmup_iters").value_or(0);
  // Python rounds a tie to the even number, as nearbyint does.
  const double steps =
      std::min(room, std::nearbyint(total * settings.real("decay_ratio").value_or(1)));
  if (steps < 1) return settings.imply_from("lr_decay_style", "constant", "decay_ratio");
  if (steps == room && shape != "minus_sqrt")
    return settings.imply_from("lr_decay_style", shape, "decay_type");
  settings.imply_from("lr_decay_style", "wsd", "decay_ratio");
  settings.imply_from("lr_wsd_decay_iters", number_text(steps), "decay_ratio");
  settings.imply_from("lr_wsd_decay_style", shape, "decay_type");
}

}  // namespace

void draft_from_torchtitan(Draft& draft) {
  Settings& settings = draft.settings;
  settings.look_in({});
  // The keys that come second are those of older releases.
  settings.define(
      {{"optimizer", "optimizer.name", "AdamW"},
       {"lr", "optimizer.lr", "8e-4"},
       {"adam_beta1", "optimizer.beta1", "0.9"},
       {"adam_beta2", "optimizer.beta2", "0.95"},
       {"adam_eps", "optimizer.eps", "1e-8"},
       {"weight_decay", "optimizer.weight_decay", "0.1"},
       {"clip_grad", "training.max_norm", "1"},
       {"lr_warmup_iters", "lr_scheduler.warmup_steps training.warmup_steps", "200"},
       {"train_iters", "lr_scheduler.total_steps training.steps", "10000"},
       {"decay_ratio", "lr_scheduler.decay_ratio"},
       {"decay_type", "lr_scheduler.decay_type", "linear"},
       {"min_lr_ratio", "lr_scheduler.min_lr_factor lr_scheduler.lr_min"},
       {"params_dtype", "training.dtype", "fp32"},
       {"tp", "parallelism.tensor_parallel_degree training.tensor_parallel_degree"},
       {"pp", "parallelism.pipeline_parallel_degree experimental.pipeline_parallel_degree"},
       {"cp", "parallelism.context_parallel_degree experimental.context_parallel_degree"},
       {"ep", "parallelism.expert_parallel_degree"},
       {"shards", "parallelism.data_parallel_shard_degree training.data_parallel_shard_degree",
        "-1"},
       {"replicas",
        "parallelism.data_parallel_replicate_degree training.data_parallel_replicate_degree",
        "1"}});
  static const KeyRules rules{
      {R"(^optimizer\.(?:implementation|fused)|^profiling)", kHarmless},
      {R"(^fault_tolerance\.semi_sync_method|^job\.custom_config_module)", Effect::update},
      {R"(^experimental\.custom_(?:import|args_module))", Effect::update},
      {R"(^training\.enable_cpu_offload)", Effect::state},
      {R"(^training\.mixed_precision_reduce)", Effect::layout, "", "float32"},
      {R"(^parallelism\.expert_tensor_parallel_degree)", Effect::layout, "", "1"}};
  draft.key_rules.push_back(&rules);
  take_pytorch_optimizer(draft);
  take_pytorch_clipping(draft);
  imply_torchtitan_schedule(settings);
  take_pytorch_schedule(draft);
  take_pytorch_formats(draft);
  for (const char* axis : {"tp", "cp", "pp", "ep"}) draft.take_field(axis, "1");
  const double shards = settings.real("shards").value_or(-1);
  draft.take("use_distributed_optimizer",
             [&] { return settings.real("shards") == 1 ? "false" : "true"; });
  if (shards != 1) {
    draft.note_only_state_is_sharded("FSDP");
    draft.leave_unless("replicas", "1", Effect::layout);
  }
  draft.take("world", [&]() -> MaybeText {
    if (shards < 1) return std::nullopt;
    double ranks = 1;
    for (const char* field : {"shards", "replicas", "tp", "cp", "pp"})
      ranks *= settings.real(field).value_or(1);
    return number_text(ranks);
  });
}

}  // namespace optbench::importer
