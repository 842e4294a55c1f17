#include "lib/workload/hugging_face_config.h"

#include <fmt/format.h>

#include <algorithm>
#include <map>
#include <optional>

#include "lib/core/errors.h"
#include "lib/core/io/user_json.h"
#include "lib/core/text.h"
#include "lib/workload/architectures.h"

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

void require_few_tensors(const TransformerSizes& sizes) {
  if (sizes.layers * (16 + 3 * sizes.experts) > kMaxTensors) {
    throw InputError(
        fmt::format("its layers would have more than {} tensors", with_commas(kMaxTensors)));
  }
}

Model gpt2_from(const Json& config) {
  TransformerSizes sizes;
  sizes.vocabulary = size_at(config, "vocab_size");
  sizes.hidden = size_at(config, "n_embd");
  sizes.layers = size_at(config, "n_layer");
  sizes.feed_forward = size_at(config, "n_inner", 4 * sizes.hidden);
  sizes.tied_head = flag_at(config, "tie_word_embeddings", true);
  sizes.positions = size_at(config, "n_positions");
  if (flag_at(config, "add_cross_attention", false)) {
    throw InputError(
        "key 'add_cross_attention' must be false; give the model's safetensors instead");
  }
  require_few_tensors(sizes);
  return gpt2_model(sizes);
}

Model llama_from(const Json& config, const std::string& type) {
  TransformerSizes sizes;
  sizes.vocabulary = size_at(config, "vocab_size");
  sizes.hidden = size_at(config, "hidden_size");
  sizes.layers = size_at(config, "num_hidden_layers");
  sizes.feed_forward = size_at(config, "intermediate_size");
  sizes.tied_head = flag_at(config, "tie_word_embeddings", false);
  const int64_t heads = size_at(config, "num_attention_heads");
  const int64_t head_size =
      size_at(config, "head_dim", type == "qwen3" ? 128 : sizes.hidden / heads);
  // Only Llama's default is one key head for each query head.
  const int64_t key_heads =
      size_at(config, "num_key_value_heads", type == "llama" ? std::optional(heads) : std::nullopt);
  sizes.query_width = heads * head_size;
  sizes.key_width = key_heads * head_size;
  sizes.head_norm_width = type == "qwen3" ? head_size : 0;
  sizes.experts = type == "mixtral" ? size_at(config, "num_local_experts") : 0;
  sizes.output_bias =
      (type == "llama" || type == "qwen3") && flag_at(config, "attention_bias", false);
  sizes.qkv_bias = sizes.output_bias || type == "qwen2";
  sizes.feed_forward_bias = type == "llama" && flag_at(config, "mlp_bias", false);
  require_few_tensors(sizes);
  return llama_model(sizes);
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

// A nested config is saved without the values that are its class's defaults.
Json language_config(const Json& given) {
  Json outer = with_lowercase_keys(given);
  for (const char* key : {"text_config", "llm_config", "language_config"}) {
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
  if (std::find(known_types().begin(), known_types().end(), type) == known_types().end()) {
    throw InputError(fmt::format(
        "key 'model_type' is {}; {}. For any other, give its safetensors or their folder",
        type.empty() ? "missing" : quote(type), suggest(type, known_types())));
  }
  Model model = type == "gpt2" ? gpt2_from(config) : llama_from(config, type);
  set_heads(config, model);
  for (const char* tower : {"vision_config", "audio_config"}) {
    if (config.contains(tower)) model.left_out.emplace_back(tower);
  }
  model.elements();  // refuses a size past the limit while its origin is at hand
  return model;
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

Model load_config(const std::filesystem::path& path) {
  const Json config = read_json_object(path);
  try {
    Model model = model_from(language_config(config));
    model.inputs = {path};
    return model;
  } catch (const InputError& error) {
    throw InputError(fmt::format("{}: {}", printable(path.string()), error.what()));
  }
}

bool is_sized_model(const std::string& text) {
  const std::string type = lowercase(text.substr(0, text.find(':')));
  return text.find('=') != std::string::npos &&
         std::count(known_types().begin(), known_types().end(), type) > 0;
}

Model sized_model(const std::string& text) {
  // Each with its key in the Llama family's configs, and in GPT-2's.
  static const std::map<std::string, std::pair<const char*, const char*>> keys{
      {"layers", {"num_hidden_layers", "n_layer"}},
      {"hidden", {"hidden_size", "n_embd"}},
      {"ffn", {"intermediate_size", "n_inner"}},
      {"heads", {"num_attention_heads", "n_head"}},
      {"vocab", {"vocab_size", "vocab_size"}},
      {"tied", {"tie_word_embeddings", "tie_word_embeddings"}},
      {"kv_heads", {"num_key_value_heads", nullptr}},
      {"head_dim", {"head_dim", nullptr}},
      {"experts", {"num_local_experts", nullptr}},
      {"positions", {nullptr, "n_positions"}}};
  const size_t colon = text.find(':');
  const std::string type = lowercase(text.substr(0, colon));
  std::vector<std::string> choices;
  for (const auto& [name, key] : keys) {
    if ((type == "gpt2" ? key.second : key.first) != nullptr &&
        (name != "experts" || type == "mixtral"))
      choices.push_back(name);
  }
  Json config{{"model_type", type}};
  for (const std::string& term : split(lowercase(text.substr(colon + 1)), '+')) {
    const std::vector<std::string> parts = split(term, '=');
    if (parts.size() != 2 || std::find(choices.begin(), choices.end(), parts[0]) == choices.end())
      throw InputError(
          fmt::format("{} is not a size of {}; {}", quote(term), type, suggest(parts[0], choices)));
    if (!config
             .emplace(type == "gpt2" ? keys.at(parts[0]).second : keys.at(parts[0]).first, parts[1])
             .second)
      throw InputError(fmt::format("size {} is given twice", quote(parts[0])));
  }
  try {
    return model_from(config);
  } catch (const InputError& error) {
    throw InputError(fmt::format("{}, read as a config.json: {}", quote(text), error.what()));
  }
}

}  // namespace optbench::workload
