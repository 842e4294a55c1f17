#include "lib/workload/stored_model.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <map>
#include <set>

#include "lib/core/errors.h"
#include "lib/core/io/user_json.h"
#include "lib/core/text.h"

namespace optbench::workload {
namespace {

namespace fs = std::filesystem;
using Reader = std::shared_ptr<const SafetensorsReader>;

// A checkpoint does not mark its buffers; these are the floating-point ones that common models
// save.
bool is_buffer(const std::string& name, const StoredTensor& tensor) {
  static const std::set<std::string> buffers{"inv_freq", "masked_bias", "running_mean",
                                             "running_var"};
  const std::string last = name.substr(name.rfind('.') + 1);
  const bool causal_mask = last == "bias" && tensor.shape.size() == 4;
  return causal_mask || buffers.contains(last);
}

void add_tensor(Model& model, const Reader& file, const std::string& name,
                const StoredTensor& tensor) {
  const bool is_float = tensor.float_dtype() || tensor.dtype == "F64";
  const bool is_packed =
      tensor.dtype.starts_with('F') || tensor.dtype.ends_with('8') || name.ends_with("weight");
  if (!is_float && is_packed && !is_buffer(name, tensor)) {
    throw InputError(
        fmt::format("{}: key {}: a quantised {} weight cannot be trained; the choices are "
                    "F32, BF16, F16, F64",
                    printable(file->path().string()), quote(name), tensor.dtype));
  }
  if (is_float && !is_buffer(name, tensor)) {
    model.tensors.push_back({name, tensor.shape, false, file});
  } else {
    model.left_out.push_back(name);
  }
}

Model load_file(const fs::path& path) {
  Model model{{}, {}, {path}};
  const Reader file = std::make_shared<SafetensorsReader>(path);
  for (const auto& [name, tensor] : file->tensors()) add_tensor(model, file, name, tensor);
  return model;
}

Model load_shards(const fs::path& path) {
  constexpr size_t kMaxIndexBytes = size_t{128} << 20;
  const Json index = read_json_object(path, kMaxIndexBytes);
  const std::string origin = printable(path.string());
  if (!index.contains("weight_map") || !index["weight_map"].is_object()) {
    throw InputError(origin + ": key 'weight_map' must map tensor names to files");
  }
  const Json& homes = index["weight_map"];
  Model model{{}, {}, {path}};
  std::map<std::string, Reader> files;
  for (auto entry = homes.begin(); entry != homes.end(); ++entry) {
    const fs::path inner =
        fs::path(entry->is_string() ? entry->get<std::string>() : "").lexically_normal();
    const std::string shard = inner.string();
    if (shard.empty() || inner.is_absolute() || *inner.begin() == ".." ||
        shard.find('\0') != std::string::npos) {
      throw InputError(fmt::format("{}: key {} must name a file in the same folder, not {}", origin,
                                   quote(entry.key()), excerpt(*entry)));
    }
    refuse_pickle(path.parent_path() / inner);
    Reader& file = files[shard];
    if (!file)
      file = std::make_shared<SafetensorsReader>(
          model.inputs.emplace_back(path.parent_path() / shard));
    const auto tensor = file->tensors().find(entry.key());
    if (tensor == file->tensors().end()) {
      throw InputError(
          fmt::format("{}: key {} is not in {}", origin, quote(entry.key()), quote(shard)));
    }
    add_tensor(model, file, tensor->first, tensor->second);
  }
  for (const auto& [shard, file] : files) {
    for (const auto& stored : file->tensors()) {
      if (homes.contains(stored.first)) continue;
      throw InputError(fmt::format("{}: key 'weight_map' omits {}, which is in {}", origin,
                                   quote(stored.first), quote(shard)));
    }
  }
  return model;
}

// Pads each run of digits, so that layer 2 sorts before layer 10.
std::string sort_key(const std::string& name) {
  constexpr size_t kWidth = 20;
  std::string key;
  for (size_t at = 0; at < name.size();) {
    const size_t digits = std::min(name.find_first_not_of("0123456789", at), name.size()) - at;
    if (digits > 0) key.append(kWidth - std::min(digits, kWidth), '0');
    key.append(name, at, std::max<size_t>(digits, 1));
    at += std::max<size_t>(digits, 1);
  }
  return key + '\0' + name;
}

std::vector<std::string> files_ending(const fs::path& folder, std::string_view suffix) {
  std::vector<std::string> names;
  std::error_code error;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder, error)) {
    const std::string name = entry.path().filename().string();
    if (lowercase(name).ends_with(suffix) && !name.starts_with('.')) names.push_back(name);
  }
  if (error)
    throw InputError(fmt::format("cannot read {}: {}", quote(folder.string()), error.message()));
  std::ranges::sort(names);
  return names;
}

}  // namespace

void refuse_pickle(const fs::path& path) {
  static const std::set<std::string> suffixes{".bin", ".ckpt", ".distcp", ".pickle",
                                              ".pkl", ".pt",   ".pth"};
  if (!suffixes.contains(lowercase(path.extension().string()))) return;
  throw InputError(fmt::format(
      "{} is a pickle checkpoint, which is never opened. Convert it in Python: "
      "safetensors.torch.save_file({{name: tensor.clone() for name, tensor in torch.load(FILE, "
      "weights_only=True).items()}}, 'model.safetensors'). For its shapes alone, name its "
      "config.json",
      quote(path.string())));
}

std::optional<fs::path> find_weights(const fs::path& folder) {
  for (const std::string suffix : {".safetensors.index.json", ".safetensors"}) {
    const std::vector<std::string> names = files_ending(folder, suffix);
    if (names.empty()) continue;
    const std::string usual = "model" + suffix;
    if (std::ranges::count(names, usual) > 0) return folder / usual;
    // One shard without its index would pass for the whole model.
    if (names.size() == 1 && names[0].find("-of-") == std::string::npos) return folder / names[0];
    throw InputError(
        fmt::format("folder {} has no model.safetensors and no index of its shards; name one of {}",
                    quote(folder.string()), printable(fmt::format("{}", fmt::join(names, ", ")))));
  }
  return std::nullopt;
}

Model load_stored_model(const fs::path& path) {
  Model model = lowercase(path.string()).ends_with(".json") ? load_shards(path) : load_file(path);
  std::map<std::string, TensorSpec> sorted;
  for (const TensorSpec& tensor : model.tensors) sorted.emplace(sort_key(tensor.name), tensor);
  model.tensors.clear();
  for (const auto& entry : sorted) model.tensors.push_back(entry.second);
  return model;
}

}  // namespace optbench::workload
