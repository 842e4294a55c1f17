// DeepSpeed's JSON, with the defaults of version 0.20.
#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "lib/core/text.h"
#include "lib/import/frameworks.h"

namespace optbench::importer {
namespace {

void take_key(Draft& draft, const std::string& axis, const std::string& key,
              const MaybeText& fallback, const std::function<bool()>& applies = nullptr) {
  draft.settings.is_on(key);
  draft.take(axis, [&]() -> MaybeText {
    if (applies && !applies()) return std::nullopt;
    const MaybeText text = draft.settings.text(key);
    return text ? text : fallback;
  });
}

bool has_warm_up(Settings& settings) {
  return settings.word("scheduler.type", "").starts_with("warmup");
}

// Muon's two halves each have a key that wins over the shared lr.
MaybeText deepspeed_lr(Settings& settings, const std::string& usual,
                       const std::string& own_key = "optimizer.params.lr") {
  settings.is_on(own_key);
  settings.used_keys();
  // These two schedulers set the lr, whatever the optimizer was given.
  if (has_warm_up(settings) && settings.word("scheduler.type", "") != "warmupcosinelr") {
    if (MaybeText peak = settings.text("scheduler.params.warmup_max_lr")) return peak;
    if (settings.word("scheduler.type", "") == "warmupdecaylr") return "0.001";
  }
  settings.used_keys();
  if (!settings.has_section(settings.key_of("optimizer.")))
    throw Unresolved("it has no optimizer, so the program makes its own");
  if (MaybeText own = settings.text(own_key)) return own;
  return settings.word("optimizer.params.lr", usual);
}

// DeepSpeed passes `optimizer.params` on to the optimizer, so the keys are PyTorch's.
void take_param(Draft& draft, const RuleSpec& rule, const FieldSpec& field,
                const MaybeText& fallback) {
  const std::string key = "optimizer.params." + field.key;
  if (field.index) draft.settings.is_on(key);
  take_key(draft, field.axis, field.index ? fmt::format("{}.{}", key, *field.index) : key, fallback,
           [&] {
             if (!draft.uses(rule.name)) return false;
             if (field.index && draft.settings.text(key))
               throw Unresolved(key + ": it must be two numbers");
             return true;
           });
}

// Only the keys of the file's own rule, or of one that a flag puts in its place, count as known.
void take_deepspeed_fields(Draft& draft, const std::string& named) {
  for (const Algorithm algorithm : kAlgorithms) {
    const RuleSpec& rule = rule_of(algorithm);
    const bool is_plain = std::ranges::count(kPlainRules, algorithm) > 0;
    if (rule.name != named && !(is_plain && draft.uses(rule.name))) continue;
    for (const FieldSpec& field : rule.fields) {
      // Adafactor's other fields are those of transformers' class.
      if (field.name != "decoupled_weight_decay" && (is_plain || field.is_required))
        take_param(draft, rule, field, default_in("deepspeed", field));
    }
  }
}

// Its Muon is Keller Jordan's, with nothing to set but the momentum and the way to iterate. The
// betas and eps are those of the Adam beside it.
void take_deepspeed_muon(Draft& draft) {
  Settings& settings = draft.settings;
  const RuleSpec& adam = rule_of(Algorithm::adam);
  for (const auto& [field, usual] :
       {std::pair{"beta1", "0.9"}, {"beta2", "0.95"}, {"eps", "1e-10"}})
    take_param(draft, adam, *adam.field(field), usual);
  const RuleSpec& muon = rule_of(Algorithm::muon);
  take_param(draft, muon, *muon.field("momentum"), "0.95");
  draft.take("decoupled_lr", [&]() -> MaybeText {
    const char* key = "optimizer.params.adam_lr";
    // --lr stands for the lr that the halves share.
    if ((!settings.is_on(key) && draft.is_flagged("lr")) || !draft.uses("muon"))
      return std::nullopt;
    const MaybeText lr = deepspeed_lr(settings, "3e-4", key);
    return parse_number(lr.value_or("")) == parse_number(draft.value_of("lr")) ? std::nullopt : lr;
  });
  for (const char* key : {"optimizer.params.ns_method", "optimizer.params.per_head_muon"})
    settings.is_on(key);
  if (!draft.uses("muon")) return;
  for (const auto& [axis, fixed] : {std::pair{"muon_nesterov", "true"},
                                    {"muon_num_ns_steps", "5"},
                                    {"muon_coefficient_type", "simple"},
                                    {"muon_scale_mode", "shape_scaling"},
                                    {"muon_eps", "1e-7"},
                                    {"muon_split_qkv", "false"}})
    draft.take(axis, [value = fixed] { return value; });
  draft.leave_if_on("optimizer.params.per_head_muon", Effect::update);
  if (settings.word("optimizer.params.ns_method", "gram") != "standard")
    draft.leave(settings.key_of("optimizer.params.ns_method"), Effect::update,
                "unless it is standard, DeepSpeed iterates on the Gram matrix in fp16; here it is "
                "the standard iteration, in bf16");
  if (draft.find("decoupled_lr") != nullptr)
    draft.leave(settings.key_of("optimizer.params.adam_lr"), Effect::update,
                "here it goes only to the embeddings and the output layer; vectors take Muon's lr",
                {"lr_overrides"});
}

void take_deepspeed_formats(Draft& draft) {
  Settings& settings = draft.settings;
  settings.alias("bf16.enabled", {settings.key_of("bfloat16.enabled")});
  draft.take("params_dtype", [&]() -> std::string {
    const bool is_bf16 = settings.flag("bf16.enabled");
    if (is_bf16 && settings.flag("fp16.enabled"))
      throw Unresolved("it asks for both bf16 and fp16");
    if (is_bf16) return "bf16";
    return settings.flag("fp16.enabled") ? "fp16" : "fp32";
  });
  const auto holds = [&](const std::string& option) {
    const std::string dtype = draft.value_of("params_dtype");
    return settings.flag(fmt::format("{0}.{0}_{1}", dtype, option));
  };
  draft.take("main_params_dtype",
             [&] { return holds("master_weights_and_grads") ? "none" : "fp32"; });
  draft.take("main_grads_dtype", [&] {
    return settings.word("data_types.grad_accum_dtype", draft.value_of("params_dtype"));
  });
  for (const char* axis : {"exp_avg_dtype", "exp_avg_sq_dtype"})
    draft.take(axis, [&]() -> std::string {
      // The Trainer's own optimizer may keep 8-bit state under DeepSpeed too.
      if (settings.word("optimizer", "").ends_with("8bit") && !draft.is_flagged("optimizer") &&
          !settings.has_section(settings.key_of("optimizer.")))
        return "8bit";
      settings.used_keys();
      const bool is_narrow = holds("optimizer_states") ||
                             !settings.flag("optimizer.params.fp32_optimizer_states", true);
      return is_narrow ? draft.value_of("params_dtype") : "fp32";
    });
  draft.take("loss_scale", [&]() -> MaybeText {
    if (draft.value_of("params_dtype") != "fp16") return std::nullopt;
    const double constant = settings.real("fp16.loss_scale").value_or(0);
    return constant == 0 ? "dynamic" : number_text(constant);
  });
  const auto is_dynamic = [&] { return draft.value_of("loss_scale") == "dynamic"; };
  draft.take("initial_loss_scale", [&]() -> MaybeText {
    if (!is_dynamic()) return std::nullopt;
    return number_text(std::exp2(settings.count("fp16.initial_scale_power").value_or(16)));
  });
  take_key(draft, "min_loss_scale", "fp16.min_loss_scale", "1", is_dynamic);
  take_key(draft, "loss_scale_window", "fp16.loss_scale_window", "1000", is_dynamic);
  take_key(draft, "hysteresis", "fp16.hysteresis", "2", is_dynamic);
}

void take_deepspeed_layout(Draft& draft) {
  Settings& settings = draft.settings;
  draft.take("use_distributed_optimizer", [&] {
    const int64_t stage = settings.count("zero_optimization.stage").value_or(0);
    if (stage > 1) draft.note_only_state_is_sharded(fmt::format("ZeRO stage {}", stage));
    const std::string key = settings.key_of("zero_optimization.stage");
    if (stage > 0 && draft.uses("adafactor"))
      draft.leave(
          key, Effect::update,
          "ZeRO gives Adafactor flat partitions, which it does not factor; here it takes the "
          "tensors");
    if ((stage == 1 || stage == 2) && draft.uses("muon") && draft.value_of("clip_grad") != "0")
      draft.leave(key, Effect::update,
                  "at stages 1 and 2, DeepSpeed clips Muon's update; here the gradient is clipped",
                  {"clip_grad"});
    return stage > 0 || settings.flag("zero_optimization") ? "true" : "false";
  });
  draft.take("tp", [&] {
    return number_text(std::max(1.0, settings.real("tensor_parallel.autotp_size").value_or(1)));
  });
  // Each rank orthogonalises the shard that AutoTP leaves it.
  if (draft.uses("muon") && draft.size_of("tp") != 1)
    draft.take("muon_tp_mode", [] { return "blockwise"; });
}

}  // namespace

void take_deepspeed_optimizer(Draft& draft) {
  Settings& settings = draft.settings;
  draft.take_rule({"adam", "sgd", "lion", "muon", "adafactor"},
                  [&] { return settings.text("optimizer.type").value_or("adam"); });
  const std::string named = draft.values.back().problem ? "" : draft.values.back().value;
  const bool is_muon = named == "muon";
  draft.take("lr", [&] {
    if (is_muon) return deepspeed_lr(settings, "0.02", "optimizer.params.muon_lr");
    return deepspeed_lr(settings, named == "adafactor" ? "0.01" : "0.001");
  });
  draft.take("weight_decay", [&] {
    if (MaybeText decay = settings.text("optimizer.params.weight_decay")) return *decay;
    const bool is_torch_adamw = !is_muon && settings.flag("optimizer.params.torch_adam") &&
                                settings.flag("optimizer.params.adam_w_mode", true);
    return std::string(is_torch_adamw ? "0.01" : "0");
  });
  draft.take("decay_policy", [] { return "all"; });
  // The type AdamW decouples the decay, whatever the mode says.
  take_key(draft, "decoupled_weight_decay", "optimizer.params.adam_w_mode", {},
           [&] { return is_muon || settings.word("optimizer.type", "") == "adam"; });
  if (is_muon) {
    take_deepspeed_muon(draft);
  } else {
    take_key(draft, "maximize", "optimizer.params.maximize", {});
    take_deepspeed_fields(draft, named);
  }
  if (!settings.has_section(settings.key_of("optimizer.")))
    draft.leave("optimizer", Effect::update,
                "the file has none, so DeepSpeed's Adam stands in for the program's own",
                {"optimizer"});
  for (const char* key : {"params.lr", "params.torch_adam", "params.set_grad_none", "params.fused",
                          "params.foreach", "params.fp32_optimizer_states", "legacy_fusion"})
    settings.is_on(fmt::format("optimizer.{}", key));
  // Another optimizer has keys of its own, and is refused by its name.
  if (!named.empty()) draft.closed_sections.push_back(settings.key_of("optimizer."));
}

void take_deepspeed_schedule(Draft& draft) {
  Settings& settings = draft.settings;
  const auto is_type = [&](const char* type) {
    return settings.word("scheduler.type", "") == type;
  };
  const auto share_of_lr = [&](const char* key, double usual, const char* lr = "lr") {
    return number_text(settings.real(key).value_or(usual) * parse_real(draft.value_of(lr)).value());
  };
  draft.take("lr_decay_style", [&]() -> MaybeText {
    if (is_type("warmupdecaylr")) return "linear";
    return is_type("warmupcosinelr") ? "cosine" : "constant";
  });
  take_key(draft, "lr_warmup_iters", "scheduler.params.warmup_num_steps", "1000",
           [&] { return has_warm_up(settings); });
  draft.take("lr_warmup_init", [&]() -> MaybeText {
    if (is_type("warmupcosinelr")) return share_of_lr("scheduler.params.warmup_min_ratio", 0);
    return has_warm_up(settings) ? settings.text("scheduler.params.warmup_min_lr") : std::nullopt;
  });
  draft.take("lr_decay_iters", [&]() -> MaybeText {
    if (!is_type("warmupdecaylr") && !is_type("warmupcosinelr")) return std::nullopt;
    if (MaybeText steps = settings.text("scheduler.params.total_num_steps")) return steps;
    throw Unresolved("its scheduler has no total_num_steps");
  });
  draft.take("min_lr", [&]() -> MaybeText {
    if (is_type("warmupcosinelr")) return share_of_lr("scheduler.params.cos_min_ratio", 1e-4);
    return is_type("warmupdecaylr") ? settings.text("scheduler.params.warmup_min_lr")
                                    : std::nullopt;
  });
  draft.take("decoupled_min_lr", [&]() -> MaybeText {
    if (draft.find("decoupled_lr") == nullptr || !is_type("warmupcosinelr")) return std::nullopt;
    return share_of_lr("scheduler.params.cos_min_ratio", 1e-4, "decoupled_lr");
  });
  if (!has_warm_up(settings))
    return draft.leave_if_on("scheduler.type", Effect::schedule, "lr_decay_style");
  settings.is_on("scheduler.params.warmup_max_lr");
  if (settings.word("scheduler.params.warmup_type", "log") != "linear")
    draft.leave(settings.key_of("scheduler.params.warmup_type"), Effect::schedule,
                "its warm-up is logarithmic, and here it is linear", {"lr_warmup_iters"});
}

void take_deepspeed_engine(Draft& draft) {
  Settings& settings = draft.settings;
  take_key(draft, "clip_grad", "gradient_clipping", "1");
  if (const DraftValue* clip = draft.find("clip_grad");
      clip->keys.empty() && settings.at(settings.key_of("gradient_clipping")) == nullptr)
    draft.notes.emplace_back(
        "older releases of DeepSpeed do not clip by default; for those, add --clip-grad 0");
  take_deepspeed_formats(draft);
  take_deepspeed_layout(draft);
  draft.leave_if_on("fp16.consecutive_hysteresis", Effect::update);
  // The rest of the keys of the sections that are known whole.
  for (const char* key :
       {"fp16.enabled", "fp16.auto_cast", "fp16.loss_scale", "fp16.initial_scale_power",
        "fp16.fp16_master_weights_and_grads", "bf16.immediate_grad_update", "bf16.loss_scale",
        "bf16.loss_scale_window", "bf16.initial_scale_power", "bf16.hysteresis",
        "bf16.min_loss_scale", "bf16.auto_cast", "bf16.check_grad_overflow",
        "bf16.bf16_master_weights_and_grads", "bf16.bf16_optimizer_states"})
    settings.is_on(key);
  for (const char* section : {"fp16.", "bf16."})
    draft.closed_sections.push_back(settings.key_of(section));
  static const KeyRules rules{
      {R"((?:amp|torch_autocast|quantize_training)\.enabled|zenflow|compression_training)",
       Effect::update},
      {R"(offload_optimizer\.device|cpu_offload|zero_quantized_weights)", Effect::state},
      {"communication_data_type|zero_quantized_gradients|prescale_gradients|sparse_gradients",
       Effect::layout},
      {"mics_shard_size|zero_hpz_partition_size|gradient_predivide_factor", Effect::layout, "",
       R"(-1|[01](\.0)?)"},
      {R"(scheduler\.params\.last_batch_iteration)", Effect::schedule, "", "-1"},
      // The parameters of another scheduler count with its type.
      {R"(offload_optimizer|zero_allow_untested_optimizer|zero_force_ds_cpu_optimizer|amp|)"
       R"(scheduler\.params\.(?:cycle|decay|lr_range)_[^.]*)",
       kHarmless}};
  draft.key_rules.push_back(&rules);
}

void draft_from_deepspeed(Draft& draft) {
  take_deepspeed_optimizer(draft);
  take_deepspeed_schedule(draft);
  take_deepspeed_engine(draft);
}

}  // namespace optbench::importer
