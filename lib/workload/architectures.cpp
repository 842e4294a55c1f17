#include "lib/workload/architectures.h"

#include <fmt/format.h>

#include <array>
#include <stdexcept>

#include "lib/workload/networks.h"

namespace optbench::workload {
namespace {

// A weight, and a bias if `bias_width` is not 0.
void add_module(Model& model, const std::string& name, Shape weight, int64_t bias_width = 0) {
  model.tensors.push_back({name + ".weight", std::move(weight)});
  if (bias_width > 0) model.tensors.push_back({name + ".bias", {bias_width}});
}

void add_linear(Model& model, const std::string& name, int64_t out, int64_t in, bool bias) {
  add_module(model, name, {out, in}, bias ? out : 0);
}

void add_feed_forward(Model& model, const std::string& layer, const TransformerSizes& s) {
  if (s.experts == 0) {
    add_linear(model, layer + "mlp.gate_proj", s.feed_forward, s.hidden, s.feed_forward_bias);
    add_linear(model, layer + "mlp.up_proj", s.feed_forward, s.hidden, s.feed_forward_bias);
    add_linear(model, layer + "mlp.down_proj", s.hidden, s.feed_forward, s.feed_forward_bias);
    return;
  }
  add_module(model, layer + "block_sparse_moe.gate", {s.experts, s.hidden});
  for (int64_t index = 0; index < s.experts; ++index) {
    const std::string expert = fmt::format("{}block_sparse_moe.experts.{}.", layer, index);
    add_module(model, expert + "w1", {s.feed_forward, s.hidden});
    add_module(model, expert + "w2", {s.hidden, s.feed_forward});
    add_module(model, expert + "w3", {s.feed_forward, s.hidden});
  }
}

Model lenet() {
  Model model;
  add_module(model, "conv1", {6, 3, 5, 5}, 6);
  add_module(model, "conv2", {16, 6, 5, 5}, 16);
  add_linear(model, "fc1", 120, 400, true);
  add_linear(model, "fc2", 84, 120, true);
  add_linear(model, "fc3", 10, 84, true);
  return model;
}

Model ragged() {
  Model model{{{"empty", {0, 5}}, {"scalar", {}}, {"cube", {3, 5, 7}}}};
  // Either side of each vector width, block size and length into which a back end cuts a tensor.
  for (const int64_t edge : {1, 4, 8, 16, 32, 64, 128, 256, 512, 4096, 8192, 32768}) {
    for (const int64_t length : {edge - 1, edge, edge + 1}) {
      model.tensors.push_back({fmt::format("flat{}", length), {length}, true});
    }
  }
  return model;
}

Model many_tensors() {
  Model model;
  for (int64_t index = 0; index < 12'500; ++index) {
    add_linear(model, fmt::format("layers.{}", index), 1 + index % 7, 5, true);
  }
  return model;
}

Model with_heads(int64_t query_heads, int64_t key_heads, Model model) {
  model.query_heads = query_heads;
  model.key_heads = key_heads;
  return model;
}

Model llama3(int64_t hidden, int64_t layers, int64_t feed_forward) {
  return with_heads(hidden / 128, 8,
                    llama_model({.vocabulary = 128256,
                                 .hidden = hidden,
                                 .layers = layers,
                                 .feed_forward = feed_forward,
                                 .query_width = hidden,
                                 .key_width = 1024}));
}

struct BuiltIn {
  const char* name;
  Model (*make)();
};

constexpr std::array<BuiltIn, 12> kBuiltIns{{
    {"tiny",
     [] {
       return with_heads(8, 8,
                         gpt2_model({.vocabulary = 136,
                                     .hidden = 32,
                                     .layers = 2,
                                     .feed_forward = 88,
                                     .tied_head = true,
                                     .positions = 24}));
     }},
    {"tiny-moe",
     [] {
       return with_heads(8, 8,
                         llama_model({.vocabulary = 136,
                                      .hidden = 16,
                                      .layers = 4,
                                      .feed_forward = 8,
                                      .tied_head = true,
                                      .query_width = 16,
                                      .key_width = 16,
                                      .experts = 8}));
     }},
    {"lenet", &lenet},
    {"gpt2",
     [] {
       return with_heads(12, 12,
                         gpt2_model({.vocabulary = 50257,
                                     .hidden = 768,
                                     .layers = 12,
                                     .feed_forward = 3072,
                                     .tied_head = true,
                                     .positions = 1024}));
     }},
    {"smollm2-135m",
     [] {
       return with_heads(9, 3,
                         llama_model({.vocabulary = 49152,
                                      .hidden = 576,
                                      .layers = 30,
                                      .feed_forward = 1536,
                                      .tied_head = true,
                                      .query_width = 576,
                                      .key_width = 192}));
     }},
    {"llama3-8b", [] { return llama3(4096, 32, 14336); }},
    {"llama3-70b", [] { return llama3(8192, 80, 28672); }},
    {"mixtral-8x7b",
     [] {
       return with_heads(32, 8,
                         llama_model({.vocabulary = 32000,
                                      .hidden = 4096,
                                      .layers = 32,
                                      .feed_forward = 14336,
                                      .query_width = 4096,
                                      .key_width = 1024,
                                      .experts = 8}));
     }},
    {"ragged", &ragged},
    {"many", &many_tensors},
    {"linear", &linear_model},
    {"mlp", &mlp_model},
}};

}  // namespace

Model gpt2_model(const TransformerSizes& sizes) {
  const int64_t hidden = sizes.hidden;
  Model model;
  add_module(model, "wte", {sizes.vocabulary, hidden});
  add_module(model, "wpe", {sizes.positions, hidden});
  for (int64_t index = 0; index < sizes.layers; ++index) {
    const std::string layer = fmt::format("h.{}.", index);
    add_module(model, layer + "ln_1", {hidden}, hidden);
    add_module(model, layer + "attn.c_attn", {hidden, 3 * hidden}, 3 * hidden);
    add_module(model, layer + "attn.c_proj", {hidden, hidden}, hidden);
    add_module(model, layer + "ln_2", {hidden}, hidden);
    add_module(model, layer + "mlp.c_fc", {hidden, sizes.feed_forward}, sizes.feed_forward);
    add_module(model, layer + "mlp.c_proj", {sizes.feed_forward, hidden}, hidden);
  }
  add_module(model, "ln_f", {hidden}, hidden);
  if (!sizes.tied_head) add_module(model, "lm_head", {sizes.vocabulary, hidden});
  return model;
}

Model llama_model(const TransformerSizes& sizes) {
  const int64_t hidden = sizes.hidden;
  Model model;
  add_module(model, "model.embed_tokens", {sizes.vocabulary, hidden});
  for (int64_t index = 0; index < sizes.layers; ++index) {
    const std::string layer = fmt::format("model.layers.{}.", index);
    add_linear(model, layer + "self_attn.q_proj", sizes.query_width, hidden, sizes.qkv_bias);
    add_linear(model, layer + "self_attn.k_proj", sizes.key_width, hidden, sizes.qkv_bias);
    add_linear(model, layer + "self_attn.v_proj", sizes.key_width, hidden, sizes.qkv_bias);
    add_linear(model, layer + "self_attn.o_proj", hidden, sizes.query_width, sizes.output_bias);
    if (sizes.head_norm_width > 0) {
      add_module(model, layer + "self_attn.q_norm", {sizes.head_norm_width});
      add_module(model, layer + "self_attn.k_norm", {sizes.head_norm_width});
    }
    add_feed_forward(model, layer, sizes);
    add_module(model, layer + "input_layernorm", {hidden});
    add_module(model, layer + "post_attention_layernorm", {hidden});
  }
  add_module(model, "model.norm", {hidden});
  if (!sizes.tied_head) add_module(model, "lm_head", {sizes.vocabulary, hidden});
  return model;
}

std::vector<std::string> built_in_model_names() {
  std::vector<std::string> names;
  names.reserve(kBuiltIns.size());
  for (const BuiltIn& model : kBuiltIns) names.emplace_back(model.name);
  return names;
}

Model built_in_model(const std::string& name) {
  for (const BuiltIn& model : kBuiltIns) {
    if (name == model.name) return model.make();
  }
  throw std::logic_error("no built-in model " + name);
}

}  // namespace optbench::workload
