#include "lib/subject/trace_format.h"

#include <fmt/format.h>

#include "lib/core/errors.h"
#include "lib/core/json.h"
#include "lib/core/text.h"

namespace optbench::subject {
namespace {

constexpr std::string_view kPrefix = "step-";
constexpr std::string_view kSuffix = ".safetensors";

Json groups_json(const RunLayout& layout, const StepHeader& header) {
  Json groups = Json::array();
  for (const Hyperparameters& h : header.groups) {
    groups.push_back({{"params", Json::array()},
                      {"lr", h.lr},
                      {"betas", {h.beta1, h.beta2}},
                      {"eps", h.eps},
                      {"weight_decay", h.weight_decay},
                      {"decoupled_weight_decay", h.decoupled_weight_decay},
                      {"amsgrad", false},
                      {"maximize", false}});
  }
  for (const TensorRecord& tensor : layout.tensors)
    groups[tensor.group]["params"].push_back(tensor.name);
  return groups;
}

Json storage_json(const Storage& storage) {
  Json slots = Json::object();
  for (const Slot slot : kSlots) {
    if (!storage.has(slot)) continue;
    const SlotFormat& format = storage.format(slot);
    const bool stochastic = format.rounding == Rounding::stochastic;
    if (!format.scaled && !format.split && !stochastic) continue;
    Json& entry = slots[std::string(name_of(slot))];
    entry = {{"dtype", format.split ? "remainder" : traits(format.dtype).name},
             {"rounding", stochastic ? "stochastic" : "nearest"}};
    if (format.scaled)
      entry["block"] = format.block == kPerTensor ? Json("tensor") : Json(format.block);
  }
  return slots;
}

DType dtype_named(const std::string& name) {
  for (const DType dtype : {DType::fp32, DType::bf16, DType::fp16, DType::fp8}) {
    if (traits(dtype).name == name) return dtype;
  }
  throw InputError(fmt::format("unknown dtype {}; {}", quote(name),
                               suggest(name, {"fp32", "bf16", "fp16", "fp8"})));
}

const StoredTensor& float_tensor(const SafetensorsReader& file, const std::string& key,
                                 const Shape* shape) {
  const auto found = file.tensors().find(key);
  if (found == file.tensors().end() || !found->second.float_dtype() ||
      (shape != nullptr && found->second.shape != *shape)) {
    throw InputError(
        fmt::format("tensor {} must be F32, BF16 or F16, in its parameter's shape", quote(key)));
  }
  return found->second;
}

SlotFormat slot_format(DType saved, const Json& declared) {
  SlotFormat format{.dtype = saved};
  const std::string dtype = declared.value("dtype", std::string(traits(saved).name));
  format.split = dtype == "remainder";
  if (!format.split) format.dtype = dtype_named(dtype);
  format.scaled = declared.contains("block") || format.dtype == DType::fp8;
  if (format.scaled && declared.value("block", Json("tensor")) != "tensor") {
    format.block = declared["block"].get<int>();
    storage_of({.state = {.block = format.block}});  // refuses any other block length
  }
  if (declared.value("rounding", "nearest") == "stochastic") format.rounding = Rounding::stochastic;
  return format;
}

TensorRecord parse_tensor(const SafetensorsReader& file, const std::string& name,
                          const Json& declared) {
  const StoredTensor& grad = float_tensor(file, "grad/" + name, nullptr);
  TensorRecord tensor{name, grad.shape, {grad.float_dtype().value(), {}}};
  for (const Slot slot : kSlots) {
    const std::string before = state_key("before", slot, name);
    const std::string after = state_key("after", slot, name);
    if (slot == Slot::master && !file.tensors().contains(after)) continue;
    if (slot == Slot::param || slot == Slot::master || file.tensors().contains(before)) {
      float_tensor(file, before, &grad.shape);
    }
    tensor.storage.slots[slot] =
        slot_format(float_tensor(file, after, &grad.shape).float_dtype().value(),
                    declared.value(std::string(name_of(slot)), Json::object()));
  }
  return tensor;
}

Hyperparameters parse_group(const Json& group) {
  if (group.value("amsgrad", false) || group.value("maximize", false)) {
    throw InputError("amsgrad and maximize cannot be judged");
  }
  const Hyperparameters values{group.at("lr"),           group.at("betas").at(0),
                               group.at("betas").at(1),  group.at("eps"),
                               group.at("weight_decay"), group.at("decoupled_weight_decay")};
  validate(values);
  return values;
}

// Reads metadata, and remembers which key a failure belongs to.
class MetadataReader {
 public:
  explicit MetadataReader(const Metadata& metadata) : metadata_(metadata) {}

  std::string word(const std::string& key, const char* fallback = nullptr) {
    key_ = key;
    if (const auto found = metadata_.find(key); found != metadata_.end()) return found->second;
    if (fallback == nullptr) throw InputError("it is missing");
    return fallback;
  }

  Json json(const std::string& key, const char* fallback = nullptr) {
    return parse_json(word(key, fallback), "not JSON");
  }

  double real(const std::string& key, const char* fallback) {
    const std::optional<double> value = parse_real(word(key, fallback));
    if (!value) throw InputError("it must be a number");
    return *value;
  }

  void require(const std::string& key, const char* only, const char* fallback = nullptr) {
    const std::string value = word(key, fallback);
    if (value != only)
      throw InputError(fmt::format("it is {}; the only choice is {}", quote(value), only));
  }

  bool has(const std::string& key) const { return metadata_.contains(key); }
  const std::string& last_key() const { return key_; }

 private:
  const Metadata& metadata_;
  std::string key_;
};

TraceStep parse_step(const SafetensorsReader& file, MetadataReader& metadata) {
  metadata.require("optbench_trace", "1");
  metadata.require("optimizer", "adam");
  metadata.require("steps", "{}", "{}");
  metadata.require("tensors", "{}", "{}");
  metadata.require("world_size", "1", "1");
  TraceStep step;
  StepHeader& header = step.header;
  header.step = metadata.json("step");
  if (header.step < 1) throw InputError("it must be at least 1");
  header.skipped = header.report.skipped = metadata.json("skipped", "false");
  header.grad_scale = static_cast<float>(metadata.real("grad_scale", "1"));
  header.max_norm = metadata.real("max_norm", "0");
  header.loss_scale = metadata.real("loss_scale", "1");
  if (metadata.has("grad_norm"))
    header.report.grad_norm = static_cast<float>(metadata.real("grad_norm", nullptr));
  step.math = dtype_named(metadata.word("math", "fp32"));
  const Json declared = metadata.json("storage", "{}");
  for (const Json& group : metadata.json("groups")) {
    for (const Json& name : group.at("params")) {
      step.tensors.push_back(parse_tensor(file, name, declared));
      step.tensors.back().group = header.groups.size();
    }
    header.groups.push_back(parse_group(group));
  }
  return step;
}

}  // namespace

std::string trace_file_name(int64_t iteration) {
  return fmt::format("{}{:06}{}", kPrefix, iteration, kSuffix);
}

std::map<int64_t, std::filesystem::path> trace_files(const std::filesystem::path& folder) {
  std::map<int64_t, std::filesystem::path> files;
  std::error_code missing;
  for (const auto& entry : std::filesystem::directory_iterator(folder, missing)) {
    const std::string name = entry.path().filename().string();
    if (!name.starts_with(kPrefix) || !name.ends_with(kSuffix)) continue;
    const std::optional<uint64_t> iteration =
        parse_unsigned(name.substr(kPrefix.size(), name.find('.') - kPrefix.size()));
    if (iteration) files.emplace(static_cast<int64_t>(*iteration), entry.path());
  }
  return files;
}

std::string state_key(std::string_view when, Slot slot, const std::string& name) {
  return fmt::format("{}/{}/{}", when, name_of(slot), name);
}

Metadata trace_metadata(const RunLayout& layout, const StepHeader& header,
                        const std::string& producer) {
  // Each float is written as the double that equals it, so that any reader gets the same value.
  const auto exact = [](double value) { return fmt::format("{}", value); };
  Metadata metadata{{"optbench_trace", "1"},
                    {"optimizer", "adam"},
                    {"step", std::to_string(header.step)},
                    {"groups", to_json_text(groups_json(layout, header))},
                    {"grad_scale", exact(header.grad_scale)},
                    {"producer", producer}};
  if (header.skipped) metadata["skipped"] = "true";
  if (header.report.grad_norm) metadata["grad_norm"] = exact(*header.report.grad_norm);
  if (header.max_norm > 0) metadata["max_norm"] = exact(header.max_norm);
  const Json storage = storage_json(layout.tensors.at(0).storage);
  if (!storage.empty()) metadata["storage"] = to_json_text(storage);
  return metadata;
}

TraceStep parse_trace_step(const SafetensorsReader& file) {
  MetadataReader metadata(file.metadata());
  const auto located = [&](std::string_view cause) {
    return InputError(fmt::format("{}: key '{}': {}", printable(file.path().string()),
                                  metadata.last_key(), printable(cause)));
  };
  try {
    return parse_step(file, metadata);
  } catch (const InputError& error) {
    throw located(error.what());
  } catch (const Json::exception& error) {
    throw located(error.what());
  }
}

}  // namespace optbench::subject
