#include <fmt/format.h>

#include "lib/import/frameworks.h"

namespace optbench::importer {
namespace {

int64_t required_size(Settings& settings, const std::string& field) {
  if (const std::optional<int64_t> size = settings.count(field)) return *size;
  throw Unresolved(fmt::format("it does not give the model's {}", field), field);
}

int64_t megatron_vocabulary(Settings& settings) {
  if (const std::optional<int64_t> size = settings.count("vocab_size")) return *size;
  if (const std::optional<int64_t> size = settings.count("padded_vocab_size")) return *size;
  constexpr int64_t kGpt2Vocabulary = 50257;
  if (settings.word("tokenizer_type", "gpt2bpetokenizer") == "gpt2bpetokenizer" &&
      (settings.is_on("merge_file") || settings.is_on("tokenizer_type")))
    return kGpt2Vocabulary;
  return required_size(settings, "vocab_size");
}

}  // namespace

MaybeText megatron_model(Settings& settings) {
  if (!settings.is_on("num_layers") && !settings.is_on("hidden_size")) return std::nullopt;
  // So that these count as the model's keys, even if it cannot be made.
  for (const char* field : {"hidden_size", "num_attention_heads", "num_key_value_heads",
                            "num_query_groups", "ffn_hidden_size", "num_experts"})
    settings.is_on(field);
  for (const char* field :
       {"multi_latent_attention", "moe_shared_expert_intermediate_size", "mtp_num_layers",
        "hybrid_override_pattern", "hybrid_layer_pattern", "hybrid_attention_ratio",
        "hybrid_mlp_ratio", "encoder_num_layers", "moe_layer_freq.0"}) {
    if (settings.is_on(field))
      throw Unresolved(fmt::format("a model with {} cannot be made from its sizes", field));
  }
  if (settings.word("moe_layer_freq", "1") != "1")
    throw Unresolved("a model with moe_layer_freq cannot be made from its sizes");
  const int64_t hidden = required_size(settings, "hidden_size");
  const int64_t heads = required_size(settings, "num_attention_heads");
  const int64_t experts = settings.count("num_experts").value_or(0);
  const bool is_gated = settings.flag("swiglu") || settings.word("activation", "").ends_with("glu");
  // Megatron shrinks a gated network to about the size of a plain one, in multiples of 64.
  int64_t inner =
      settings.count("ffn_hidden_size").value_or(is_gated ? 8 * hidden / 3 / 64 * 64 : 4 * hidden);
  if (experts > 0) inner = settings.count("moe_ffn_hidden_size").value_or(inner);
  // The first key is Megatron-DeepSpeed's.
  const int64_t groups = settings.count("num_key_value_heads")
                             .value_or(settings.flag("group_query_attention", true)
                                           ? settings.count("num_query_groups").value_or(heads)
                                           : heads);
  const bool is_tied = settings.flag("share_embeddings_and_output_weights",
                                     !settings.flag("untie_embeddings_and_output_weights"));
  const std::string sizes = fmt::format("layers={}+hidden={}+ffn={}+heads={}+vocab={}+tied={}",
                                        required_size(settings, "num_layers"), hidden, inner, heads,
                                        megatron_vocabulary(settings), is_tied);
  const bool has_positions =
      settings.word("position_embedding_type", "learned_absolute") == "learned_absolute" &&
      !settings.flag("use_rotary_position_embeddings");
  if (!is_gated && groups == heads && experts == 0) {
    const int64_t positions =
        has_positions ? settings.count("max_position_embeddings").value_or(0) : 0;
    return fmt::format("gpt2:{}+positions={}", sizes,
                       positions > 0 || !has_positions ? std::max<int64_t>(positions, 1)
                                                       : required_size(settings, "seq_length"));
  }
  if (!is_gated)
    throw Unresolved(
        "a model with experts or grouped queries, and no gate, cannot be made from its sizes");
  const std::optional<int64_t> head = settings.count("kv_channels");
  return fmt::format("{}:{}+kv_heads={}{}{}", experts > 0 ? "mixtral" : "llama", sizes, groups,
                     head ? fmt::format("+head_dim={}", *head) : "",
                     experts > 0 ? fmt::format("+experts={}", experts) : "");
}

}  // namespace optbench::importer
