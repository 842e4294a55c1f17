#include "lib/workload/built_in_models.h"

#include <fmt/format.h>

#include <array>
#include <stdexcept>

#include "lib/workload/hugging_face_config.h"
#include "lib/workload/networks.h"

namespace optbench::workload {
namespace {

Model lenet() {
  Model model;
  model.add_module("conv1", {6, 3, 5, 5}, 6);
  model.add_module("conv2", {16, 6, 5, 5}, 16);
  model.add_linear("fc1", 120, 400, true);
  model.add_linear("fc2", 84, 120, true);
  model.add_linear("fc3", 10, 84, true);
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
    model.add_linear(fmt::format("layers.{}", index), 1 + index % 7, 5, true);
  }
  return model;
}

struct BuiltIn {
  const char* name;
  const char* sizes;  // of a transformer, as --model takes them; null for a model that `make` makes
  Model (*make)() = nullptr;
};

constexpr std::array<BuiltIn, 12> kBuiltIns{{
    {"tiny", "gpt2:layers=2+hidden=32+ffn=88+heads=8+vocab=136+positions=24"},
    {"tiny-moe",
     "mixtral:layers=4+hidden=16+ffn=8+heads=8+kv_heads=8+vocab=136+experts=8+tied=true"},
    {"lenet", nullptr, &lenet},
    {"gpt2", "gpt2:layers=12+hidden=768+ffn=3072+heads=12+vocab=50257+positions=1024"},
    {"smollm2-135m",
     "llama:layers=30+hidden=576+ffn=1536+heads=9+kv_heads=3+vocab=49152+tied=true"},
    {"llama3-8b", "llama:layers=32+hidden=4096+ffn=14336+heads=32+kv_heads=8+vocab=128256"},
    {"llama3-70b", "llama:layers=80+hidden=8192+ffn=28672+heads=64+kv_heads=8+vocab=128256"},
    {"mixtral-8x7b",
     "mixtral:layers=32+hidden=4096+ffn=14336+heads=32+kv_heads=8+vocab=32000+experts=8"},
    {"ragged", nullptr, &ragged},
    {"many", nullptr, &many_tensors},
    {"linear", nullptr, &linear_model},
    {"mlp", nullptr, &mlp_model},
}};

}  // namespace

std::vector<std::string> built_in_model_names() {
  std::vector<std::string> names;
  names.reserve(kBuiltIns.size());
  for (const BuiltIn& model : kBuiltIns) names.emplace_back(model.name);
  return names;
}

Model built_in_model(const std::string& name) {
  for (const BuiltIn& model : kBuiltIns) {
    if (name == model.name) return model.sizes == nullptr ? model.make() : sized_model(model.sizes);
  }
  throw std::logic_error("no built-in model " + name);
}

}  // namespace optbench::workload
