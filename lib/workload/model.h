// The tensors that an optimizer is run on.
#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "lib/core/io/safetensors.h"
#include "lib/core/matrix_layout.h"
#include "lib/core/shape.h"

namespace optbench::workload {

inline constexpr int64_t kMaxTensors = 1'000'000;

// Before a config.json or its folder, this has transformers build even a type that is built in.
inline constexpr std::string_view kTransformersPrefix = "transformers:";

struct DeclaredRole;

struct TensorSpec {
  std::string name;
  Shape shape;
  // Set for a tensor that was given as a bare element count, which stands for a flattened weight
  // matrix, not for a bias or a norm.
  bool flattened = false;
  // The file that holds the tensor's weights; null if no file does.
  std::shared_ptr<const SafetensorsReader> file = nullptr;
  // If set, every weight has this value, in place of a random one.
  std::optional<float> constant = std::nullopt;

  bool is_bare_shape = false;  // it was given as a shape, so no name says how to split it

  // If set, supplies the weights from index `first` on, in place of a file.
  std::function<void(int64_t first, std::span<float> values)> read = nullptr;

  // Set if transformers built the model. It then decides the tensor's role, in place of its name.
  std::shared_ptr<const DeclaredRole> declared = nullptr;

  bool is_embedding_or_output() const;
  // A weight of two dimensions that is no embedding, of tokens or of positions, and no output
  // layer.
  bool is_hidden_matrix() const;
  // The shape that decides parameter groups and parallel splits. A flattened matrix is 1 x n.
  Shape grouping_shape() const { return flattened ? Shape{1, shape[0]} : shape; }
};

struct Model {
  std::vector<TensorSpec> tensors;
  std::vector<std::string> left_out = {};          // stored tensors that no optimizer updates
  std::vector<std::filesystem::path> inputs = {};  // every file that it comes from
  int64_t query_heads = 0;                         // both counts are 0 if they are not known
  int64_t key_heads = 0;
  std::string architecture = {};  // the class of transformers that built it; empty if none did
  std::vector<std::string> warnings = {};  // where it may differ from the model that was meant

  int64_t elements() const;
  // The Q, K and V of a fused attention weight; empty if the tensor is none, or its heads are
  // unknown.
  std::optional<MatrixLayout> qkv_matrices(const TensorSpec& tensor) const;
  // Adds NAME.weight, and NAME.bias if `bias_width` is not 0.
  void add_module(const std::string& name, Shape weight, int64_t bias_width = 0);
  void add_linear(const std::string& name, int64_t out, int64_t in, bool bias) {
    add_module(name, {out, in}, bias ? out : 0);
  }
};

// Whether `text` is a built-in name, a list of shapes or a type with sizes, as opposed to a path.
bool is_literal_model(const std::string& text);

// Builds the model of a config.json, which it is given as one line. Throws InputError.
using ModelBuilder = std::function<Model(const std::string& config)>;

// A built-in name; shapes such as 278011, 100x100 or 0+7+1000*3x5; a config.json; a safetensors
// file or index; or a folder with those. A config that is not built in goes to `build`. Throws
// InputError.
Model load_model(const std::string& text, const ModelBuilder& build = nullptr);

int64_t count_layers(const Model& model);
// For each tensor, the position of its layer among the model's layers, from 0; none outside them.
std::vector<std::optional<int64_t>> layer_positions(const Model& model);

// Keeps the first `count` layers and everything outside the layers. Throws InputError if the model
// has fewer.
Model first_layers(const Model& model, int64_t count);

}  // namespace optbench::workload
