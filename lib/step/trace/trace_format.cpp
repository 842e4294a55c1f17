#include "lib/step/trace/trace_format.h"

#include <fmt/format.h>

#include "lib/comm/mesh.h"
#include "lib/core/errors.h"
#include "lib/core/group_json.h"
#include "lib/core/text.h"

namespace optbench::subject {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kPrefix = "step-";
constexpr std::string_view kRankPrefix = "rank-";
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

Json storage_json(const TensorRecord& tensor) {
  Json slots = Json::object();
  for (const Slot slot : kSlots) {
    if (!tensor.storage.has(slot)) continue;
    const SlotFormat& format = tensor.storage.format(slot);
    const bool stochastic = format.rounding == Rounding::stochastic;
    if (!format.scaled && !format.split && !stochastic) continue;
    Json& entry = slots[std::string(name_of(slot))];
    entry = {{"dtype", format.name()}, {"rounding", stochastic ? "stochastic" : "nearest"}};
    if (format.scaled)
      entry["block"] = format.block == kPerTensor ? Json("tensor") : Json(format.block);
    if (const Codebook* book = format.codebook.get())
      entry.update({{"codes", book->codes},
                    {"least_scale", book->least_scale},
                    {"resolution", book->resolution}});
  }
  return slots;
}

Json piece_json(const TensorRecord& tensor) {
  const ElementMap elements = tensor.elements();
  Ranges ranges;
  for (int64_t done = 0; done < tensor.length;) {
    const int64_t count =
        std::min(tensor.length - done, elements.run - (elements.first + done) % elements.run);
    ranges.emplace_back(elements.logical(done), elements.logical(done) + count);
    done += count;
  }
  return {{"shape", tensor.shape}, {"shard_shape", tensor.shape}, {"ranges", ranges}};
}

// The library's formats are the same for every tensor that has the slot; another subject's vary.
void add_tensor_metadata(const RunLayout& layout, Json& storage, Json& tensors) {
  for (const TensorRecord& tensor : layout.tensors) {
    if (tensor.piece) tensors[tensor.name] = piece_json(tensor);
    if (const std::optional<MatrixLayout>& matrices = tensor.matrices)
      tensors[tensor.name]["matrices"] = {{"count", matrices->count},
                                          {"rows", matrices->rows},
                                          {"columns", matrices->columns},
                                          {"column_blocks", matrices->column_blocks},
                                          {"row_kinds", matrices->row_kinds}};
    if (layout.promises.asked_formats) {
      storage.update(storage_json(tensor));
      continue;
    }
    Json& entry = tensors[tensor.name];
    entry["storage"] = storage_json(tensor);
    entry["math"] = traits(tensor.arithmetic.math).name;
    if (tensor.arithmetic.scaling) entry["scaling"] = traits(*tensor.arithmetic.scaling).name;
  }
}

void add_trace_file(const fs::path& path, TraceFiles& files) {
  const std::string name = path.filename().string();
  if (!name.starts_with(kPrefix) || !name.ends_with(kSuffix)) return;
  const std::vector<std::string> parts = split(name.substr(kPrefix.size()), '.');
  const std::optional<uint64_t> iteration = parse_unsigned(parts.front());
  std::optional<uint64_t> rank = parts.size() == 2 ? std::optional<uint64_t>(0) : std::nullopt;
  if (parts.size() == 3 && parts[1].starts_with(kRankPrefix))
    rank = parse_unsigned(parts[1].substr(kRankPrefix.size()));
  if (!iteration || !rank || *iteration > uint64_t{kMaxElements} ||
      *rank >= uint64_t{comm::kMaxRanks}) {
    throw InputError(fmt::format("{} is not named as {} or {}", quote(path.string()),
                                 trace_file_name(17), trace_file_name(17, 3)));
  }
  const auto [place, is_new] =
      files[static_cast<int64_t>(*iteration)].emplace(static_cast<int>(*rank), path);
  if (!is_new)
    throw InputError(fmt::format("{} and {} are the same step and rank", quote(path.string()),
                                 quote(place->second.string())));
}

}  // namespace

std::string trace_file_name(int64_t iteration, std::optional<int> rank) {
  return fmt::format("{}{:06}{}{}", kPrefix, iteration,
                     rank ? fmt::format(".{}{}", kRankPrefix, *rank) : "", kSuffix);
}

TraceFiles trace_files(const fs::path& place) {
  TraceFiles files;
  std::error_code missing;
  if (fs::is_regular_file(place, missing)) add_trace_file(place, files);
  for (const auto& entry : fs::directory_iterator(place, missing))
    add_trace_file(entry.path(), files);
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
  if (header.edited) metadata["edited"] = "true";
  const StepReport& report = header.own_report.value_or(header.report);
  if (report.grad_norm) metadata["grad_norm"] = exact(*report.grad_norm);
  if (header.max_norm > 0) metadata["max_norm"] = exact(header.max_norm);
  if (header.loss_scale != 1) metadata["loss_scale"] = exact(header.loss_scale);
  if (layout.peers != nullptr) {
    metadata["rank"] = std::to_string(header.rank);
    metadata["world_size"] = std::to_string(layout.peers->size());
  }
  std::map<std::string, Json> parts{{"storage", Json::object()},
                                    {"variants", header.variants.declared()}};
  add_tensor_metadata(layout, parts["storage"], parts["tensors"]);
  for (size_t index = 0; index < layout.tensors.size(); ++index) {
    const TensorRecord& tensor = layout.tensors[index];
    if (header.steps[index] != 0 && header.steps[index] != header.step)
      parts["steps"][tensor.name] = header.steps[index];
    if (tensor.storage.has_fp8_param())
      parts["fp8_params"][tensor.name] = tensor.storage.fp8.describe();
  }
  for (const auto& [key, value] : parts) {
    if (!value.empty()) metadata[key] = to_json_text(value);
  }
  return metadata;
}

}  // namespace optbench::subject
