#include "lib/subject/trace_format.h"

#include <fmt/format.h>

#include "lib/core/errors.h"
#include "lib/core/group_json.h"
#include "lib/core/text.h"

namespace optbench::subject {
namespace {

constexpr std::string_view kPrefix = "step-";
constexpr std::string_view kSuffix = ".safetensors";

Json groups_json(const RunLayout& layout, const StepHeader& header) {
  Json groups = Json::array();
  for (const Hyperparameters& h : header.groups) {
    groups.push_back(to_json(h));
    groups.back()["params"] = Json::array();
  }
  for (const TensorRecord& tensor : layout.tensors)
    groups[tensor.group]["params"].push_back(tensor.name);
  return groups;
}

void add_storage(const Storage& storage, Json& slots) {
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
                          const Hyperparameters& rule, bool skipped, const Json& declared) {
  const auto has = [&](const std::string& key) { return file.tensors().contains(key); };
  TensorRecord tensor{
      name, float_tensor(file, state_key("before", Slot::param, name), nullptr).shape, {}};
  const bool has_grad = has("grad/" + name);
  if (has_grad)
    tensor.storage.grad = float_tensor(file, "grad/" + name, &tensor.shape).float_dtype().value();
  const Storage needed = storage_of({}, rule);
  for (const Slot slot : kSlots) {
    const std::string before = state_key("before", slot, name);
    const std::string after = state_key("after", slot, name);
    // An optimizer may make its moments only at their first update.
    const bool may_lack = slot == Slot::master || !has_grad || skipped;
    if (!needed.has(slot) || (slot != Slot::param && may_lack && !has(after) && !has(before)))
      continue;
    if (slot == Slot::master || has(before)) float_tensor(file, before, &tensor.shape);
    tensor.storage.slots[slot] =
        slot_format(float_tensor(file, after, &tensor.shape).float_dtype().value(),
                    declared.value(std::string(name_of(slot)), Json::object()));
  }
  return tensor;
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
  const Algorithm algorithm = algorithm_named(metadata.word("optimizer"));
  metadata.require("fp8_params", "{}", "{}");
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
  const Json steps = metadata.json("steps", "{}");
  for (const Json& group : metadata.json("groups")) {
    const Hyperparameters& rule =
        header.groups.emplace_back(hyperparameters_from(group, algorithm));
    for (const Json& entry : group.at("params")) {
      const std::string name = entry;
      step.tensors.push_back(parse_tensor(file, name, rule, header.skipped, declared));
      step.tensors.back().group = header.groups.size() - 1;
      const int64_t count = steps.value(name, header.step);
      if (count < 1)
        throw InputError(fmt::format("the step of {} must be at least 1", quote(name)));
      header.steps.push_back(file.tensors().contains("grad/" + name) ? count : 0);
    }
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
                    {"optimizer", name_of(header.groups.at(0).algorithm)},
                    {"step", std::to_string(header.step)},
                    {"groups", to_json_text(groups_json(layout, header))},
                    {"grad_scale", exact(header.grad_scale)},
                    {"producer", producer}};
  if (header.skipped) metadata["skipped"] = "true";
  if (header.report.grad_norm) metadata["grad_norm"] = exact(*header.report.grad_norm);
  if (header.max_norm > 0) metadata["max_norm"] = exact(header.max_norm);
  Json storage = Json::object();
  Json steps = Json::object();
  Json fp8 = Json::object();
  for (size_t index = 0; index < layout.tensors.size(); ++index) {
    const TensorRecord& tensor = layout.tensors[index];
    add_storage(tensor.storage, storage);
    if (header.steps[index] != 0 && header.steps[index] != header.step)
      steps[tensor.name] = header.steps[index];
    if (tensor.storage.has_fp8_param()) fp8[tensor.name] = tensor.storage.fp8.describe();
  }
  if (!steps.empty()) metadata["steps"] = to_json_text(steps);
  if (!fp8.empty()) metadata["fp8_params"] = to_json_text(fp8);
  if (header.loss_scale != 1) metadata["loss_scale"] = exact(header.loss_scale);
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
