#include "lib/workload/hugging_face_config.h"

#include <fmt/format.h>

#include <algorithm>
#include <optional>

#include "lib/core/errors.h"
#include "lib/core/json.h"
#include "lib/core/text.h"
#include "lib/workload/architectures.h"

namespace optbench::workload {
namespace {

// Any two such sizes multiply without overflow.
constexpr uint64_t kMaxSize = uint64_t{1} << 30;

bool is_set(const Json& config, const char* key) {
  return config.contains(key) && !config[key].is_null();
}

int64_t size_at(const Json& config, const char* key,
                std::optional<int64_t> fallback = std::nullopt) {
  if (!is_set(config, key)) {
    if (fallback) return *fallback;
    throw InputError(fmt::format("key '{}' is missing", key));
  }
  const Json& value = config[key];
  if (!value.is_number_unsigned() || value == 0 || value.get<uint64_t>() > kMaxSize) {
    throw InputError(
        fmt::format("key '{}' must be a whole number from 1 to 2^30, not {}", key, excerpt(value)));
  }
  return value.get<int64_t>();
}

bool flag_at(const Json& config, const char* key, bool fallback) {
  if (!is_set(config, key)) return fallback;
  if (!config[key].is_boolean()) {
    throw InputError(
        fmt::format("key '{}' must be true or false, not {}", key, excerpt(config[key])));
  }
  return config[key].get<bool>();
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

Model model_from(const Json& config) {
  const std::vector<std::string> known{"gpt2", "llama", "mistral", "mixtral", "qwen2", "qwen3"};
  const bool named = is_set(config, "model_type") && config["model_type"].is_string();
  const std::string type = named ? lowercase(config["model_type"].get<std::string>()) : "";
  if (std::find(known.begin(), known.end(), type) == known.end()) {
    throw InputError(fmt::format("key 'model_type' is {}; {}. For any other, give its safetensors",
                                 named ? quote(type) : "missing", suggest(type, known)));
  }
  return type == "gpt2" ? gpt2_from(config) : llama_from(config, type);
}

}  // namespace

void read_heads(const std::filesystem::path& path, Model& model) {
  try {
    const Json config = read_json_object(path);
    model.inputs.push_back(path);
    set_heads(config, model);
  } catch (const InputError&) {
    // The weights are all that a run needs.
  }
}

Model load_config(const std::filesystem::path& path) {
  const Json config = read_json_object(path);
  try {
    Model model = model_from(config);
    model.inputs = {path};
    set_heads(config, model);
    model.elements();  // refuses a size past the limit while the file's name is at hand
    return model;
  } catch (const InputError& error) {
    throw InputError(fmt::format("{}: {}", printable(path.string()), error.what()));
  }
}

}  // namespace optbench::workload
