#include "lib/workload/hugging_face_config.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <map>
#include <optional>

#include "lib/core/errors.h"
#include "lib/core/io/user_json.h"
#include "lib/core/text.h"

namespace optbench::workload {
namespace {

// Any two such sizes multiply without overflow.
constexpr uint64_t kMaxSize = uint64_t{1} << 30;

bool is_set(const Json& config, const char* key) { return !config.value(key, Json()).is_null(); }

int64_t size_at(const Json& config, const char* key,
                std::optional<int64_t> fallback = std::nullopt) {
  if (!is_set(config, key)) {
    if (fallback) return *fallback;
    throw InputError(fmt::format("key '{}' is missing", key));
  }
  const Json& value = config[key];
  const uint64_t size = parse_count(scalar_text(value)).value_or(0);
  if (size == 0 || size > kMaxSize) {
    throw InputError(
        fmt::format("key '{}' must be a whole number from 1 to 2^30, not {}", key, excerpt(value)));
  }
  return static_cast<int64_t>(size);
}

void require_few_tensors(int64_t layers, int64_t experts = 0) {
  if (layers * (16 + 3 * experts) > kMaxTensors) {
    throw InputError(
        fmt::format("its layers would have more than {} tensors", with_commas(kMaxTensors)));
  }
}

// Here and in llama_from, the tensors have the names and shapes that Hugging Face stores.
Model gpt2_from(const Json& config) {
  const int64_t vocabulary = size_at(config, "vocab_size");
  const int64_t hidden = size_at(config, "n_embd");
  const int64_t layers = size_at(config, "n_layer");
  const int64_t inner = size_at(config, "n_inner", 4 * hidden);
  const bool is_tied = flag_at(config, "tie_word_embeddings", true);
  const int64_t positions = size_at(config, "n_positions");
  require_few_tensors(layers);

  Model model;
  model.add_module("wte", {vocabulary, hidden});
  model.add_module("wpe", {positions, hidden});
  for (int64_t index = 0; index < layers; ++index) {
    const std::string layer = fmt::format("h.{}.", index);
    model.add_module(layer + "ln_1", {hidden}, hidden);
    model.add_module(layer + "attn.c_attn", {hidden, 3 * hidden}, 3 * hidden);
    model.add_module(layer + "attn.c_proj", {hidden, hidden}, hidden);
    model.add_module(layer + "ln_2", {hidden}, hidden);
    model.add_module(layer + "mlp.c_fc", {hidden, inner}, inner);
    model.add_module(layer + "mlp.c_proj", {inner, hidden}, hidden);
  }
  model.add_module("ln_f", {hidden}, hidden);
  if (!is_tied) model.add_module("lm_head", {vocabulary, hidden});
  return model;
}

void add_experts(Model& model, const std::string& prefix, int64_t experts, int64_t hidden,
                 int64_t inner) {
  model.add_module(prefix + "gate", {experts, hidden});
  for (int64_t index = 0; index < experts; ++index) {
    const std::string expert = fmt::format("{}experts.{}.", prefix, index);
    model.add_module(expert + "w1", {inner, hidden});
    model.add_module(expert + "w2", {hidden, inner});
    model.add_module(expert + "w3", {inner, hidden});
  }
}

Model llama_from(const Json& config, const std::string& type) {
  const int64_t vocabulary = size_at(config, "vocab_size");
  const int64_t hidden = size_at(config, "hidden_size");
  const int64_t layers = size_at(config, "num_hidden_layers");
  const int64_t inner = size_at(config, "intermediate_size");
  const bool is_tied = flag_at(config, "tie_word_embeddings", false);
  const int64_t heads = size_at(config, "num_attention_heads");
  const int64_t head_size = size_at(config, "head_dim", type == "qwen3" ? 128 : hidden / heads);
  // Only Llama's default is one key head for each query head.
  const int64_t key_heads =
      size_at(config, "num_key_value_heads", type == "llama" ? std::optional(heads) : std::nullopt);
  const int64_t experts = type == "mixtral" ? size_at(config, "num_local_experts") : 0;
  const bool output_bias =
      (type == "llama" || type == "qwen3") && flag_at(config, "attention_bias", false);
  const bool qkv_bias = output_bias || type == "qwen2";
  const bool mlp_bias = type == "llama" && flag_at(config, "mlp_bias", false);
  require_few_tensors(layers, experts);

  Model model;
  model.add_module("model.embed_tokens", {vocabulary, hidden});
  for (int64_t index = 0; index < layers; ++index) {
    const std::string layer = fmt::format("model.layers.{}.", index);
    model.add_linear(layer + "self_attn.q_proj", heads * head_size, hidden, qkv_bias);
    model.add_linear(layer + "self_attn.k_proj", key_heads * head_size, hidden, qkv_bias);
    model.add_linear(layer + "self_attn.v_proj", key_heads * head_size, hidden, qkv_bias);
    model.add_linear(layer + "self_attn.o_proj", hidden, heads * head_size, output_bias);
    if (type == "qwen3") {
      model.add_module(layer + "self_attn.q_norm", {head_size});
      model.add_module(layer + "self_attn.k_norm", {head_size});
    }
    if (experts > 0) {
      add_experts(model, layer + "block_sparse_moe.", experts, hidden, inner);
    } else {
      model.add_linear(layer + "mlp.gate_proj", inner, hidden, mlp_bias);
      model.add_linear(layer + "mlp.up_proj", inner, hidden, mlp_bias);
      model.add_linear(layer + "mlp.down_proj", hidden, inner, mlp_bias);
    }
    model.add_module(layer + "input_layernorm", {hidden});
    model.add_module(layer + "post_attention_layernorm", {hidden});
  }
  model.add_module("model.norm", {hidden});
  if (!is_tied) model.add_module("lm_head", {vocabulary, hidden});
  return model;
}

void set_heads(const Json& config, Model& model) {
  model.query_heads = size_at(config, "num_attention_heads", size_at(config, "n_head", 0));
  model.key_heads = size_at(config, "num_key_value_heads", model.query_heads);
}

// The types whose language model is one of the known ones.
std::string type_of(const Json& config) {
  static const std::map<std::string, std::string> same_as{{"qwen2_vl", "qwen2"},
                                                          {"qwen2_vl_text", "qwen2"},
                                                          {"qwen2_5_vl", "qwen2"},
                                                          {"qwen2_5_vl_text", "qwen2"},
                                                          {"qwen3_vl_text", "qwen3"}};
  const std::string type =
      is_set(config, "model_type") ? lowercase(scalar_text(config["model_type"])) : "";
  return same_as.contains(type) ? same_as.at(type) : type;
}

const std::vector<std::string>& known_types() {
  static const std::vector<std::string> types{"gpt2",    "llama", "mistral",
                                              "mixtral", "qwen2", "qwen3"};
  return types;
}

constexpr std::array kTowers{"vision_config", "audio_config"};
constexpr std::array kLanguageParts{"text_config", "llm_config", "language_config"};

// A nested config is saved without the values that are its class's defaults.
Json language_config(const Json& given) {
  Json outer = with_lowercase_keys(given);
  for (const char* key : kLanguageParts) {
    if (!outer.contains(key) || !outer[key].is_object()) continue;
    Json inner = with_lowercase_keys(outer[key]);
    const std::string type = type_of(inner);
    if (type == "llama" || type == "mistral") {
      const Json usual{{"vocab_size", 32000},
                       {"hidden_size", 4096},
                       {"num_hidden_layers", 32},
                       {"num_attention_heads", 32},
                       {"intermediate_size", type == "llama" ? 11008 : 14336},
                       {"num_key_value_heads", type == "llama" ? Json() : Json(8)}};
      for (const auto& item : usual.items()) {
        if (!is_set(inner, item.key().c_str())) inner[item.key()] = item.value();
      }
    }
    outer.update(inner);
    break;
  }
  return outer;
}

Model model_from(const Json& config) {
  const std::string type = type_of(config);
  Model model = type == "gpt2" ? gpt2_from(config) : llama_from(config, type);
  set_heads(config, model);
  model.elements();  // refuses a size past the limit while its origin is at hand
  return model;
}

// Whether the config is of a model with several parts, of which language_config picks one.
bool has_other_parts(const Json& outer) {
  const bool is_known =
      outer.contains("model_type") &&
      std::ranges::count(known_types(), lowercase(scalar_text(outer["model_type"]))) > 0;
  const auto has = [&](const char* key) { return outer.contains(key); };
  return !is_known || std::ranges::any_of(kTowers, has) || std::ranges::any_of(kLanguageParts, has);
}

// Whether the class `name` has the tensors that model_from makes. A class for another task has
// another head, and a bare model has none, as if its head were tied.
bool is_language_model(const std::string& name, const Json& config) {
  const std::string type = type_of(config);
  if (name == type + "model") return flag_at(config, "tie_word_embeddings", type == "gpt2");
  if (type == "gpt2") return name == "gpt2lmheadmodel";
  const bool is_like_llama = type == "llama" || type == "mistral";
  return name == type + "forcausallm" ||
         (is_like_llama && (name == "llamaforcausallm" || name == "mistralforcausallm"));
}

// Why model_from cannot read the config; empty if it can.
std::string why_not_built_in(const Json& outer, const Json& config) {
  if (std::ranges::count(known_types(), type_of(config)) == 0)
    return fmt::format("key 'model_type' is {}",
                       quote(scalar_text(outer.value("model_type", config["model_type"]))));
  if (flag_at(config, "add_cross_attention", false)) return "key 'add_cross_attention' is true";
  if (!config.value("per_layer_config", Json()).empty()) return "key 'per_layer_config' is set";
  const Json classes = outer.value("architectures", Json());
  if (classes.empty() || has_other_parts(outer)) return "";
  const std::string name = scalar_text(classes.front());
  return is_language_model(lowercase(name), config) ? "" : "key 'architectures' has " + quote(name);
}

// The keys that ask for experts or further norms, which a built-in type's class does not read.
std::vector<std::string> unread_structure(const Json& config) {
  const std::string type = type_of(config);
  std::vector<std::string_view> marks{"sandwich", "post_norm", "lora_rank", "nextn",
                                      "shared_expert"};
  if (type != "mixtral") marks.insert(marks.end(), {"expert", "moe_"});
  if (type != "qwen3") marks.insert(marks.end(), {"qk_norm", "qk_layernorm"});
  std::vector<std::string> keys;
  for (const auto& item : config.items()) {
    const auto is_in_key = [&](std::string_view mark) {
      return item.key().find(mark) != std::string::npos;
    };
    const bool is_on =
        !item.value().empty() && parse_boolean(scalar_text(item.value())).value_or(true);
    if (is_on && std::ranges::any_of(marks, is_in_key)) keys.push_back(quote(item.key()));
  }
  return keys;
}

void warn_of_own_code(const Json& config, const std::string& built, Model& model) {
  if (!is_set(config, "auto_map")) return;
  model.warnings.push_back(fmt::format(
      "the code that the config's 'auto_map' names is not run: these are the tensors of "
      "transformers' {}",
      built));
}

Model built_in_config(const Json& outer, const Json& config) {
  Model model = model_from(config);
  const std::string type = type_of(config);
  for (const char* tower : kTowers) {
    if (config.contains(tower)) model.left_out.emplace_back(tower);
  }
  if (has_other_parts(outer))
    model.warnings.push_back(fmt::format(
        "this is only the config's language model; for all of its parts, write {} before the path",
        quote(kTransformersPrefix)));
  if (const std::vector<std::string> keys = unread_structure(config); !keys.empty())
    model.warnings.push_back(
        fmt::format("a {} gets no tensors from the config's {}, here or in transformers", type,
                    fmt::join(keys, ", ")));
  warn_of_own_code(config, type, model);
  return model;
}

Model config_by_transformers(const Json& given, const ModelBuilder& build) {
  if (!is_set(given, "model_type")) throw InputError("key 'model_type' is missing");
  if (!build) throw InputError("no Python was given");
  Model model = build(to_json_text(given));
  if (given.value("architectures", Json()).empty())
    model.warnings.push_back(fmt::format(
        "the config has no 'architectures', so it is taken for a {}", model.architecture));
  warn_of_own_code(given, model.architecture, model);
  return model;
}

Model any_config(const Json& given, const ModelBuilder& build) {
  const Json outer = with_lowercase_keys(given);
  const Json config = language_config(outer);
  if (!is_set(config, "model_type")) throw InputError("key 'model_type' is missing");
  const std::string reason = why_not_built_in(outer, config);
  if (reason.empty()) return built_in_config(outer, config);
  try {
    return config_by_transformers(given, build);
  } catch (const InputError& error) {
    throw InputError(fmt::format(
        "{}, so transformers must build the model, but {}. Or give its safetensors or their folder",
        reason, error.what()));
  }
}

template <class Read>
Model config_file(const std::filesystem::path& path, Read read) {
  const Json given = read_json_object(path);
  try {
    Model model = read(given);
    if (!model.architecture.empty()) read_heads(path, model);
    model.inputs = {path};
    return model;
  } catch (const InputError& error) {
    throw InputError(fmt::format("{}: {}", printable(path.string()), error.what()));
  }
}

// For each size of a sized model, its key in a config of that type.
std::map<std::string, std::string> config_keys(const std::string& type) {
  const bool is_gpt2 = type == "gpt2";
  std::map<std::string, std::string> keys{{"layers", is_gpt2 ? "n_layer" : "num_hidden_layers"},
                                          {"hidden", is_gpt2 ? "n_embd" : "hidden_size"},
                                          {"ffn", is_gpt2 ? "n_inner" : "intermediate_size"},
                                          {"heads", is_gpt2 ? "n_head" : "num_attention_heads"},
                                          {"vocab", "vocab_size"},
                                          {"tied", "tie_word_embeddings"}};
  if (is_gpt2) keys["positions"] = "n_positions";
  if (!is_gpt2) keys.insert({{"kv_heads", "num_key_value_heads"}, {"head_dim", "head_dim"}});
  if (type == "mixtral") keys["experts"] = "num_local_experts";
  return keys;
}

}  // namespace

void read_heads(const std::filesystem::path& path, Model& model) {
  try {
    const Json config = language_config(read_json_object(path));
    model.inputs.push_back(path);
    set_heads(config, model);
  } catch (const InputError&) {
    // The weights are all that a run needs.
  }
}

Model load_config(const std::filesystem::path& path, const ModelBuilder& build) {
  return config_file(path, [&](const Json& given) { return any_config(given, build); });
}

Model build_config(const std::filesystem::path& path, const ModelBuilder& build) {
  return config_file(path, [&](const Json& given) { return config_by_transformers(given, build); });
}

bool is_sized_model(const std::string& text) {
  const std::string type = lowercase(text.substr(0, text.find(':')));
  return text.find('=') != std::string::npos && std::ranges::count(known_types(), type) > 0;
}

Model sized_model(const std::string& text) {
  const size_t colon = text.find(':');
  const std::string type = lowercase(text.substr(0, colon));
  const std::map<std::string, std::string> keys = config_keys(type);
  std::vector<std::string> choices;
  choices.reserve(keys.size());
  for (const auto& entry : keys) choices.push_back(entry.first);
  Json config{{"model_type", type}};
  for (const std::string& term : split(lowercase(text.substr(colon + 1)), '+')) {
    const std::vector<std::string> parts = split(term, '=');
    if (parts.size() != 2 || !keys.contains(parts[0]))
      throw InputError(
          fmt::format("{} is not a size of {}; {}", quote(term), type, suggest(parts[0], choices)));
    if (!config.emplace(keys.at(parts[0]), parts[1]).second)
      throw InputError(fmt::format("size {} is given twice", quote(parts[0])));
  }
  try {
    return model_from(config);
  } catch (const InputError& error) {
    throw InputError(fmt::format("{}, read as a config.json: {}", quote(text), error.what()));
  }
}

}  // namespace optbench::workload
