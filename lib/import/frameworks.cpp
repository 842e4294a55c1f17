// Tells which framework a file belongs to.
#include "lib/import/frameworks.h"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <re2/re2.h>

#include <algorithm>
#include <map>

namespace optbench::importer {
namespace {

// The first that fits is taken, so a framework comes before those whose keys it builds on.
const std::vector<Framework>& known_frameworks() {
  using enum Syntax;
  static const std::vector<Framework> all{
      {"ms-swift", "", nullptr, {arguments, yaml_or_json}, {"(train|tuner)_type=.*"}},
      {"GPT-NeoX", "", nullptr, {yaml_or_json}, {"pipe_parallel_size=.*"}},
      {"torchtitan",
       "torchtitan",
       &draft_from_torchtitan,
       {toml},
       {R"((job\.dump_folder|model\.flavor|parallelism\.\w+_degree)=.*)",
        R"((training|optimizer|lr_scheduler)\..*)"}},
      {"torchtune", "torchtune", &draft_from_torchtune, {yaml_or_json}, {R"(.*\._component_=.*)"}},
      {"verl",
       "verl",
       &draft_from_verl,
       {yaml_or_json},
       {R"(actor_rollout_ref\..*|(.*\.)?_target_=verl\..*)"}},
      {"axolotl",
       "axolotl",
       &draft_from_axolotl,
       {yaml_or_json},
       {"base_model=.*", R"((datasets|pretraining_dataset|sequence_len|micro_batch_size)[.=].*)"},
       true},
      {"LLaMA-Factory",
       "llama-factory",
       &draft_from_llama_factory,
       {arguments, yaml_or_json},
       {"model_name_or_path=.*", "(stage|finetuning_type|cutoff_len)=.*"}},
      {"Hugging Face",
       "transformers",
       &draft_from_training_arguments,
       {arguments, yaml_or_json},
       {"(per_device_train_batch_size|num_train_epochs|lr_scheduler_type|adam_epsilon)=.*|"
        "optim=(paged_)?(adamw_.*|adafactor)",
        "(learning_rate|output_dir|model_name_or_path)=.*"},
       true},
      {"NeMo 1",
       "nemo1",
       &draft_from_nemo_1,
       {yaml_or_json},
       {R"(model\.optim\.(name|sched\.).*)"}},
      {"NeMo 2",
       "nemo2",
       &draft_from_nemo_2,
       {yaml_or_json},
       {R"(optim\.config\..*|trainer\.strategy\.\w+_parallel_size=.*)"}},
      {"DeepSpeed",
       "deepspeed",
       &draft_from_deepspeed,
       {yaml_or_json},
       {R"((zero_optimization|train_micro_batch_size_per_gpu|optimizer\.type|)"
        R"((fp16|bf16|bfloat16)\.enabled)[.=].*)"}},
      {"Megatron-Bridge",
       "megatron-bridge",
       &draft_from_bridge,
       {yaml_or_json},
       {R"((.*\.)?_target_=megatron\..*|mixed_precision=.*\w[-_]mixed|mixed_precision\.(bf|fp)16=.*|)"
        R"((train\.train_iters|scheduler\.lr_(decay|warmup)_(style|iters|samples|fraction)|)"
        R"(model\.\w+_model_parallel_size|ddp\.(grad_reduce_in_fp32|overlap_grad_reduce)|)"
        R"(optimizer\.(adam_eps|use_(distributed|precision_aware)_optimizer|muon_\w+))=.*)",
        R"((optimizer|mixed_precision|scheduler)[.=].*)"}},
      {"Megatron",
       "megatron",
       &draft_from_megatron_arguments,
       {arguments},
       {R"((\w+_model_parallel_size|train_(iters|samples)|lr_(decay|warmup)_(style|iters|samples))"
        R"(|use_(distributed|precision_aware)_optimizer|num_attention_heads)=.*)"},
       true}};
  return all;
}

const RE2& evidence_regex(const char* pattern) {
  static const auto compiled = [] {
    std::map<const char*, std::unique_ptr<RE2>> all;
    for (const Framework& framework : known_frameworks()) {
      for (const char* text : framework.evidence)
        all[text] = std::make_unique<RE2>(text, RE2::Latin1);
    }
    return all;
  }();
  return *compiled.at(pattern);
}

constexpr const char* kThroughWatch =
    "record the job with optbench watch --trace DIR, and give --from DIR";

}  // namespace

std::vector<std::string> framework_options() {
  std::vector<std::string> options;
  for (const Framework& framework : known_frameworks()) {
    if (framework.draft != nullptr) options.emplace_back(framework.option);
  }
  return options;
}

const Framework& framework_named(const std::string& option) {
  for (const Framework& framework : known_frameworks()) {
    if (framework.draft != nullptr && framework.option == lowercase(option)) return framework;
  }
  throw InputError(fmt::format("--framework: unknown value {}; {}", quote(option),
                               suggest(option, framework_options())));
}

const Framework& framework_of(const Settings& settings, Syntax syntax, bool is_bare_list) {
  std::vector<std::string> lines;
  for (const Setting& setting : settings.unread())
    lines.push_back(plain_key(setting.key) + "=" + lowercase(setting.value.value_or("")));
  const auto is_there = [&](const char* pattern) {
    const RE2& regex = evidence_regex(pattern);
    return std::ranges::any_of(
        lines, [&](const std::string& line) { return RE2::FullMatch(line, regex); });
  };
  for (const Framework& framework : known_frameworks()) {
    if (std::ranges::count(framework.syntaxes, syntax) == 0 ||
        !std::ranges::all_of(framework.evidence, is_there))
      continue;
    if (framework.draft != nullptr) return framework;
    throw InputError(
        fmt::format("it is {}'s, whose files are not read; {}", framework.name, kThroughWatch));
  }
  if (is_bare_list) return framework_named("megatron");
  throw InputError(fmt::format(
      "it is not a recipe that is known: it has no key that only one framework uses. Name the "
      "framework with --framework ({}); or {}. A suite file needs no --from",
      fmt::join(framework_options(), ", "), kThroughWatch));
}

}  // namespace optbench::importer
