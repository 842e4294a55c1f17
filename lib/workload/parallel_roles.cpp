// A tensor's role comes from the last part of its module's name, unless transformers built the
// model. A tensor whose name is not known here is whole on every tp rank. pp deals out the layers
// by their numbers, with the embeddings on the first stage and the rest on the last, and an
// embedding with no separate head is tied and lies on both. ep deals out the tensors under
// experts.N.
#include "lib/workload/parallel_roles.h"

#include <algorithm>
#include <map>

#include "lib/core/text.h"
#include "lib/workload/transformers_model.h"

namespace optbench::workload {
namespace {

using Split = ParallelRole::Split;
using Partial = ParallelRole::Partial;

struct LinearLayer {
  bool splits_outputs;  // column-parallel, or else row-parallel
  bool is_transposed;   // GPT-2 stores [in, out]
  Split split;
  int64_t sections = 1;
};

const std::map<std::string, LinearLayer>& linear_layers() {
  static const std::map<std::string, LinearLayer> layers{
      {"q_proj", {true, false, Split::query_heads}},
      {"k_proj", {true, false, Split::key_heads}},
      {"v_proj", {true, false, Split::key_heads}},
      {"o_proj", {false, false, Split::query_heads}},
      {"gate_proj", {true, false, Split::even}},
      {"up_proj", {true, false, Split::even}},
      {"down_proj", {false, false, Split::even}},
      {"w1", {true, false, Split::even}},
      {"w3", {true, false, Split::even}},
      {"w2", {false, false, Split::even}},
      {"c_attn", {true, true, Split::query_heads, 3}},
      {"c_fc", {true, true, Split::even}},
      {"c_proj", {false, true, Split::even}}};
  return layers;
}

ParallelRole role_in_layer(const LinearLayer& layer, size_t dimensions) {
  if (dimensions == 2)
    return {layer.split, layer.splits_outputs == layer.is_transposed ? 1U : 0U, layer.sections};
  if (dimensions != 1) return {};
  // A row-parallel layer adds its bias after the sum over tp.
  return layer.splits_outputs ? ParallelRole{layer.split, 0, layer.sections}
                              : ParallelRole{.partial = Partial::with_sequence_parallel};
}

// Under sequence parallelism, each tp rank applies a norm or a router to its own tokens only.
Partial partial_by_name(const std::string& module) {
  const bool is_norm = module.find("norm") != std::string::npos || module.starts_with("ln_");
  const bool is_router = module == "gate" || module == "shared_expert_gate";
  return is_norm || is_router ? Partial::with_sequence_parallel : Partial::never;
}

ParallelRole role_of(const TensorSpec& tensor, const std::string& module) {
  if (tensor.declared) {
    ParallelRole role = tensor.declared->parallel;
    if (role.split == Split::none && role.partial == Partial::never)
      role.partial = partial_by_name(module);
    return role;
  }
  if (tensor.flattened) return {Split::uneven, 1};
  if (tensor.shape.empty()) return {};
  if (tensor.is_bare_shape) return {Split::uneven};
  if (tensor.is_embedding_or_output()) return {Split::vocabulary};
  if (const auto layer = linear_layers().find(module); layer != linear_layers().end())
    return role_in_layer(layer->second, tensor.shape.size());
  if (module == "q_norm" || module == "k_norm") return {.partial = Partial::always};
  return {.partial = partial_by_name(module)};
}

}  // namespace

std::vector<ParallelRole> parallel_roles(const Model& model) {
  const std::vector<std::optional<int64_t>> layers = layer_positions(model);
  std::vector<ParallelRole> roles;
  bool has_output = false;
  for (const TensorSpec& tensor : model.tensors) {
    const std::string name = lowercase(tensor.name);
    const std::vector<std::string> parts = split(name, '.');
    const std::string module = parts.size() < 2 ? "" : parts[parts.size() - 2];
    ParallelRole& role = roles.emplace_back(role_of(tensor, module));
    role.layer = layers[roles.size() - 1];
    role.is_input = role.is_input || module == "wte" || module == "wpe" ||
                    name.find("embed") != std::string::npos;
    if (tensor.declared) continue;
    has_output = has_output || (role.split == Split::vocabulary && !role.is_input);
    const auto experts = std::find(parts.begin(), parts.end(), "experts");
    if (experts == parts.end() || experts + 1 == parts.end()) continue;
    if (const std::optional<uint64_t> number = parse_unsigned(experts[1]);
        number && *number < kMaxTensors)
      role.expert = static_cast<int64_t>(*number);
  }
  if (!model.architecture.empty()) return roles;
  for (ParallelRole& role : roles)
    role.is_tied = role.split == Split::vocabulary && !role.layer && !has_output;
  return roles;
}

}  // namespace optbench::workload
