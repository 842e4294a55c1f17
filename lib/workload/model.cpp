#include "lib/workload/model.h"

#include <fmt/format.h>

#include <algorithm>
#include <optional>
#include <set>

#include "lib/core/errors.h"
#include "lib/core/io/user_text.h"
#include "lib/core/text.h"
#include "lib/workload/built_in_models.h"
#include "lib/workload/hugging_face_config.h"
#include "lib/workload/stored_model.h"
#include "lib/workload/transformers_model.h"

namespace optbench::workload {
namespace {

namespace fs = std::filesystem;

bool is_shape_list(const std::string& text) {
  return !text.empty() && text[0] >= '0' && text[0] <= '9' &&
         text.find_first_not_of("0123456789xX*+") == std::string::npos;
}

Model model_of_shapes(const std::string& text) {
  const auto number = [&](const std::string& digits) {
    const std::optional<uint64_t> value = parse_unsigned(digits);
    if (!value || *value > uint64_t{kMaxElements}) {
      throw InputError(
          fmt::format("{} is not a list of shapes such as 278011, 100x100 or 7+1000*3x5, "
                      "with at most 2^48 elements",
                      quote(text)));
    }
    return static_cast<int64_t>(*value);
  };
  Model model;
  for (const std::string& term : split(lowercase(text), '+')) {
    const size_t star = term.find('*');
    const bool repeated = star != std::string::npos;
    const int64_t copies = repeated ? number(term.substr(0, star)) : 1;
    if (copies > kMaxTensors - std::ssize(model.tensors)) {
      throw InputError(
          fmt::format("{} has more than {} tensors", quote(text), with_commas(kMaxTensors)));
    }
    Shape shape;
    for (const std::string& extent : split(term.substr(repeated ? star + 1 : 0), 'x')) {
      shape.push_back(number(extent));
    }
    element_count(shape);  // refuses a bad one before it is copied
    for (int64_t copy = 0; copy < copies; ++copy) {
      model.tensors.push_back({fmt::format("weight{}", model.tensors.size()), shape,
                               shape.size() == 1, nullptr, std::nullopt, true});
    }
  }
  if (model.tensors.size() == 1) model.tensors[0].name = "weight";
  return model;
}

// Hugging Face's cache keeps a model under snapshots/, and the name of the latest in refs/main.
fs::path snapshot_in(const fs::path& folder) {
  std::error_code ignored;
  const fs::path latest = folder / "refs" / "main";
  if (!fs::is_regular_file(latest, ignored)) return folder;
  return folder / "snapshots" / fs::path(trimmed(read_user_text(latest))).filename();
}

Model model_in_folder(const fs::path& folder, const ModelBuilder& build) {
  if (const std::optional<fs::path> weights = find_weights(folder)) {
    Model model = load_stored_model(*weights);
    read_heads(folder / "config.json", model);
    return model;
  }
  std::error_code ignored;
  // Beside a pickle, config.json's random weights would be mistaken for the user's own.
  for (const fs::directory_entry& entry : fs::directory_iterator(folder, ignored)) {
    if (entry.path().filename() != "training_args.bin") refuse_pickle(entry.path());
  }
  if (fs::exists(folder / "config.json", ignored))
    return load_config(folder / "config.json", build);
  throw InputError(
      fmt::format("folder {} has no safetensors file and no config.json", quote(folder.string())));
}

Model model_at(const fs::path& path, const ModelBuilder& build) {
  std::error_code error;
  const fs::file_status status = fs::status(path, error);
  if (fs::is_directory(status)) return model_in_folder(snapshot_in(path), build);
  if (!fs::exists(status)) {
    throw InputError(fmt::format("{} is not a file, a folder, a shape or a built-in model; {}",
                                 quote(path.string()),
                                 suggest(path.string(), built_in_model_names())));
  }
  const std::string name = lowercase(path.filename().string());
  refuse_pickle(path);
  const bool is_config = name.ends_with(".json") && !name.ends_with(".index.json");
  return is_config ? load_config(path, build) : load_stored_model(path);
}

fs::path config_at(const fs::path& path) {
  std::error_code ignored;
  return fs::is_directory(path, ignored) ? snapshot_in(path) / "config.json" : path;
}

// The number after the first part of a name that says it holds layers.
std::optional<uint64_t> layer_of(const std::string& name) {
  static const std::set<std::string> containers{"h", "layer", "layers", "block", "blocks"};
  const std::vector<std::string> parts = split(name, '.');
  for (size_t i = 0; i + 1 < parts.size(); ++i) {
    const std::optional<uint64_t> layer = parse_unsigned(parts[i + 1]);
    if (layer && containers.contains(parts[i])) return layer;
  }
  return std::nullopt;
}

std::set<uint64_t> layers_of(const Model& model) {
  std::set<uint64_t> layers;
  for (const TensorSpec& tensor : model.tensors) {
    if (const std::optional<uint64_t> layer = layer_of(tensor.name)) layers.insert(*layer);
  }
  return layers;
}

// The part of a name before ".weight"; empty for any other name.
std::string module_of_weight(const std::string& name) {
  const std::vector<std::string> parts = split(name, '.');
  return parts.size() >= 2 && parts.back() == "weight" ? parts[parts.size() - 2] : "";
}

}  // namespace

bool TensorSpec::is_embedding_or_output() const {
  static const std::set<std::string> modules{"wte",       "embed_tokens", "word_embeddings",
                                             "embedding", "lm_head",      "output_layer"};
  return (declared && declared->is_embedding_or_output) || modules.contains(module_of_weight(name));
}

bool TensorSpec::is_hidden_matrix() const {
  static const std::set<std::string> embeddings{"wpe", "position_embeddings", "embed_positions",
                                                "token_type_embeddings"};
  return shape.size() == 2 && !is_embedding_or_output() &&
         !(declared && declared->is_lookup_table) && !embeddings.contains(module_of_weight(name));
}

std::optional<MatrixLayout> Model::qkv_matrices(const TensorSpec& tensor) const {
  if (tensor.shape.size() != 2 || element_count(tensor.shape) == 0) return std::nullopt;
  const std::string module = module_of_weight(tensor.name);
  const int64_t rows = tensor.shape[0];
  const int64_t columns = tensor.shape[1];
  // GPT-2 stores [in, out], with Q, K and V side by side.
  if (module == "c_attn" && columns == 3 * rows) return MatrixLayout{1, rows, columns, 3};
  const int64_t heads = query_heads + 2 * key_heads;
  if (query_heads == 0 || key_heads == 0 || rows % heads != 0 || query_heads % key_heads != 0)
    return std::nullopt;
  // Megatron has a group of rows for each key head, and Phi-3 has one group.
  if (module != "linear_qkv" && module != "qkv_proj") return std::nullopt;
  const int64_t keys = rows / heads * (module == "qkv_proj" ? key_heads : 1);
  return MatrixLayout{1, rows, columns, 1, {query_heads / key_heads * keys, keys, keys}};
}

int64_t Model::elements() const {
  int64_t total = 0;
  for (const TensorSpec& tensor : tensors) {
    total += element_count(tensor.shape);
    if (total > kMaxElements) throw InputError("the model has more than 2^48 elements");
  }
  return total;
}

void Model::add_module(const std::string& name, Shape weight, int64_t bias_width) {
  tensors.push_back({name + ".weight", std::move(weight)});
  if (bias_width > 0) tensors.push_back({name + ".bias", {bias_width}});
}

bool is_literal_model(const std::string& text) {
  const std::vector<std::string> names = built_in_model_names();
  return is_shape_list(text) || is_sized_model(text) ||
         std::ranges::count(names, lowercase(text)) > 0;
}

Model load_model(const std::string& text, const ModelBuilder& build) {
  Model model;
  if (is_shape_list(text)) {
    model = model_of_shapes(text);
  } else if (is_sized_model(text)) {
    model = sized_model(text);
  } else if (text.starts_with(kTransformersPrefix)) {
    model = build_config(config_at(text.substr(kTransformersPrefix.size())), build);
  } else {
    model = is_literal_model(text) ? built_in_model(lowercase(text)) : model_at(text, build);
  }
  if (model.elements() == 0) {
    throw InputError(fmt::format("{} has no floating-point weights to update", quote(text)));
  }
  return model;
}

int64_t count_layers(const Model& model) { return std::ssize(layers_of(model)); }

std::vector<std::optional<int64_t>> layer_positions(const Model& model) {
  const std::set<uint64_t> numbers = layers_of(model);
  const std::vector<uint64_t> sorted(numbers.begin(), numbers.end());
  std::vector<std::optional<int64_t>> positions(model.tensors.size());
  for (size_t index = 0; index < positions.size(); ++index) {
    if (const std::optional<uint64_t> layer = layer_of(model.tensors[index].name))
      positions[index] = std::lower_bound(sorted.begin(), sorted.end(), *layer) - sorted.begin();
  }
  return positions;
}

Model first_layers(const Model& model, int64_t count) {
  Model trimmed = model;
  trimmed.tensors.clear();
  if (const int64_t layers = count_layers(model); layers < count)
    throw InputError(
        fmt::format("cannot keep {}: the model has {}", counted(count, "layer"), layers));
  const std::vector<std::optional<int64_t>> positions = layer_positions(model);
  for (size_t index = 0; index < positions.size(); ++index) {
    if (positions[index].value_or(-1) < count) trimmed.tensors.push_back(model.tensors[index]);
  }
  return trimmed;
}

}  // namespace optbench::workload
