#include "lib/workload/model.h"

#include <gmock/gmock.h>

#include "lib/workload/weights.h"
#include "tests/support/refusal.h"
#include "tests/support/temp_folder.h"

namespace optbench::test {
namespace {

using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;
using workload::load_model;

std::vector<std::string> names_of(const workload::Model& model) {
  std::vector<std::string> names;
  for (const workload::TensorSpec& tensor : model.tensors) names.push_back(tensor.name);
  return names;
}

std::string refused(const std::string& text) {
  return refusal([&] { load_model(text); });
}

// Each tensor holds 1, 2, 3 and so on.
void write_weights(const std::filesystem::path& path,
                   const std::vector<SafetensorsWriter::Entry>& entries) {
  SafetensorsWriter writer(path, entries, {});
  for (size_t entry = 0; entry < entries.size(); ++entry) {
    for (int64_t index = 0; index < element_count(entries[entry].shape); ++index) {
      writer.write_floats(entry, index, std::vector{static_cast<float>(index + 1)});
    }
  }
  writer.file().create();
}

TEST(Model, BuiltInsHaveTheirPublishedSizes) {
  EXPECT_EQ(load_model("gpt2").tensors.size(), 148);
  EXPECT_EQ(load_model("GPT2").elements(), 124'439'808);
  EXPECT_EQ(load_model("smollm2-135m").elements(), 134'515'008);
  EXPECT_EQ(load_model("llama3-8b").elements(), 8'030'261'248);
  EXPECT_EQ(load_model("llama3-70b").elements(), 70'553'706'496);
  EXPECT_EQ(load_model("mixtral-8x7b").elements(), 46'702'792'704);
  EXPECT_EQ(load_model("lenet").elements(), 62'006);
  EXPECT_EQ(load_model("many").tensors.size(), 25'000);
}

TEST(Model, TinyIsSmallAndSplitsEightWays) {
  const workload::Model tiny = load_model("tiny");
  EXPECT_LT(tiny.elements(), 50'000);
  for (const workload::TensorSpec& tensor : tiny.tensors) {
    for (const int64_t extent : tensor.shape) EXPECT_EQ(extent % 8, 0) << tensor.name;
  }
}

TEST(Model, ReadsListsOfShapes) {
  EXPECT_THAT(load_model("100x100").tensors.at(0).shape, ElementsAre(100, 100));
  EXPECT_EQ(load_model("7+0+1000*3x5").elements(), 15'007);
  EXPECT_THAT(refused("0"), HasSubstr("no floating-point weights"));
  EXPECT_THAT(refused("3x"), HasSubstr("list of shapes"));
  EXPECT_THAT(refused("99999999x99999999"), HasSubstr("2^48"));
  EXPECT_THAT(refused("99999999999*1"), HasSubstr("1,000,000 tensors"));
  EXPECT_THAT(refused("gtp2x"), HasSubstr("llama3-8b"));
}

TEST(Model, KeepsTheFirstLayersAndAllThatIsOutsideThem) {
  EXPECT_EQ(first_layers(load_model("gpt2"), 2).tensors.size(), 4 + 2 * 12);
  EXPECT_EQ(first_layers(load_model("mixtral-8x7b"), 1).tensors.size(), 3 + 7 + 8 * 3);
  EXPECT_THAT(refusal([] { first_layers(load_model("gpt2"), 13); }), HasSubstr("the model has 12"));
}

TEST(Model, ReadsHuggingFaceConfigs) {
  const TempFolder folder;
  const auto elements = [&](const std::string& config) {
    folder.write("config.json", config);
    return load_model(folder.path()).elements();
  };
  EXPECT_EQ(elements(R"({"model_type": "gpt2", "vocab_size": 50257, "n_embd": 768, "n_layer": 6,
                         "n_positions": 1024, "n_inner": null})"),
            81'912'576);  // distilgpt2
  EXPECT_EQ(
      elements(
          R"({"model_type": "qwen2", "vocab_size": 151936, "hidden_size": 896, "num_hidden_layers": 24,
                         "intermediate_size": 4864, "num_attention_heads": 14, "num_key_value_heads": 2,
                         "tie_word_embeddings": true})"),
      494'032'768);  // Qwen2.5-0.5B
  EXPECT_EQ(
      elements(
          R"({"model_type": "qwen3", "vocab_size": 151936, "hidden_size": 1024, "num_hidden_layers": 28,
                         "intermediate_size": 3072, "num_attention_heads": 16, "num_key_value_heads": 8,
                         "head_dim": 128, "tie_word_embeddings": true})"),
      596'049'920);  // Qwen3-0.6B
}

TEST(Model, ABadConfigNamesTheFileAndTheKey) {
  const TempFolder folder;
  const auto message = [&](const std::string& config) {
    return refused(folder.write("config.json", config));
  };
  EXPECT_THAT(
      message(R"({"model_type": "lama"})"),
      AllOf(HasSubstr("config.json: key 'model_type' is 'lama'"), HasSubstr("transformers")));
  EXPECT_THAT(message("{}"), HasSubstr("key 'model_type' is missing"));
  EXPECT_THAT(message(R"({"model_type": "gpt2"})"), HasSubstr("key 'vocab_size' is missing"));
  EXPECT_THAT(message(R"({"model_type": "gpt2", "vocab_size": -3})"),
              HasSubstr("key 'vocab_size' must be a whole number"));
  EXPECT_THAT(
      message(
          R"({"model_type": "gpt2", "vocab_size": 1, "n_embd": 1, "n_layer": 999999999, "n_positions": 1})"),
      HasSubstr("tensors"));
}

TEST(Model, AConfigThatOnlyResemblesABuiltInTypeIsNotTakenForOneInSilence) {
  const TempFolder folder;
  const auto llama = [&](const std::string& keys) {
    return folder.write("config.json", R"({"model_type": "llama", "vocab_size": 8, "hidden_size": 4,
        "num_hidden_layers": 1, "intermediate_size": 4, "num_attention_heads": 1, )" +
                                           keys + "}");
  };
  for (const char* keys : {R"("architectures": ["LlamaForSequenceClassification"])",
                           R"("architectures": ["LlamaModel"])",
                           R"("per_layer_config": {"0": {"intermediate_size": 8}})"})
    EXPECT_THAT(refused(llama(keys)), HasSubstr("transformers must build")) << keys;
  for (const auto& [keys, words] : {std::pair{R"("num_local_experts": 8)", "'num_local_experts'"},
                                    {R"("use_qk_norm": true)", "'use_qk_norm'"},
                                    {R"("auto_map": {"AutoModel": "own.Model"})", "is not run"},
                                    {R"("text_config": {})", "only the config's language model"}})
    EXPECT_THAT(load_model(llama(keys)).warnings, ElementsAre(HasSubstr(words)));
  for (const char* keys : {R"("architectures": ["LLaMAForCausalLM"], "per_layer_config": null)",
                           R"("architectures": ["LlamaModel"], "tie_word_embeddings": true)",
                           R"("num_experts": 0, "use_qk_norm": false, "moe_layers": [])"})
    EXPECT_THAT(load_model(llama(keys)).warnings, ElementsAre()) << keys;
}

TEST(Model, ReadsShardsInNumericOrderAndLeavesOutBuffers) {
  const TempFolder folder;
  write_weights(folder.path() / "a.safetensors",
                {{"h.10.w", "BF16", {2, 2}}, {"h.2.attn.bias", "F32", {1, 1, 2, 2}}});
  write_weights(folder.path() / "b.safetensors", {{"h.2.w", "F16", {3}}});
  EXPECT_THAT(refused(folder.path()), HasSubstr("name one of a.safetensors, b.safetensors"));

  const auto index = [&](const std::string& entries) {
    folder.write("model.safetensors.index.json", R"({"weight_map": {)" + entries + "}}");
    return folder.path();
  };
  const std::string first_shard = R"("h.10.w": "a.safetensors", "h.2.attn.bias": "a.safetensors")";
  const workload::Model model = load_model(index(first_shard + R"(, "h.2.w": "b.safetensors")"));
  EXPECT_THAT(names_of(model), ElementsAre("h.2.w", "h.10.w"));
  EXPECT_THAT(model.left_out, ElementsAre("h.2.attn.bias"));
  EXPECT_EQ(model.inputs.size(), 3);
  std::vector<float> values(3);
  workload::Weights(model, workload::WeightPattern::model, 0).fill(1, 1, values);
  EXPECT_THAT(values, ElementsAre(2, 3, 4));

  EXPECT_THAT(refused(index(R"("h.10.w": "a.safetensors")")), HasSubstr("omits 'h.2.attn.bias'"));
  EXPECT_THAT(refused(index(first_shard + R"(, "x": "b.safetensors")")),
              HasSubstr("key 'x' is not in"));
  EXPECT_THAT(refused(index(R"("x": "c.safetensors")")), HasSubstr("c.safetensors': No such file"));
  EXPECT_THAT(refused(index(R"("x": "../a.safetensors")")), HasSubstr("in the same folder"));
}

TEST(Model, RefusesALoneShardAPickleAndQuantisedWeights) {
  const TempFolder folder;
  const std::string header = R"({"up_blocks":{"dtype":"U8","shape":[1],"data_offsets":[0,1]}})";
  const std::string packed = static_cast<char>(header.size()) + std::string(7, '\0') + header + "x";
  EXPECT_THAT(refused(folder.write("packed/model.safetensors", packed)), HasSubstr("quantised U8"));
  write_weights(folder.path() / "model-00001-of-00002.safetensors", {{"w", "F32", {1}}});
  EXPECT_THAT(refused(folder.path()), HasSubstr("no index"));
  EXPECT_THAT(refused(folder.write("pytorch_model.bin", "PK")), HasSubstr("pickle"));
}

}  // namespace
}  // namespace optbench::test
