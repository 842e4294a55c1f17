#include "lib/optim/checkpoint_file.h"

#include <fmt/format.h>

#include "lib/core/errors.h"
#include "lib/core/group_json.h"
#include "lib/core/hasher.h"
#include "lib/core/text.h"
#include "lib/optim/saved_state.h"

namespace optbench::optim {
namespace {

constexpr const char* kVersionKey = "optbench_checkpoint";
constexpr const char* kChecksumKey = "checksum";
constexpr const char* kCommonStepKey = "common_step";

Metadata metadata_of(const Progress& progress) {
  Json groups = Json::array();
  for (const ParamGroup& group : progress.param_groups) {
    groups.push_back(to_json(group.values));
    groups.back().update(
        {{"min_lr", group.min_lr}, {"lr_mult", group.lr_mult}, {"wd_mult", group.wd_mult}});
  }
  Json tensors = Json::object();
  for (const auto& [name, tensor] : progress.tensors) {
    tensors[name] = {
        {"group", tensor.group}, {"formats", tensor.formats}, {"step", tensor.step.value()}};
  }
  // Not to_json_text: a name that it mended would no longer match on loading.
  Metadata metadata{{kVersionKey, "1"},
                    {"param_groups", groups.dump()},
                    {"params", tensors.dump()},
                    {"applied_steps", std::to_string(progress.applied_steps)},
                    {"seeds", Json(progress.seeds).dump()}};
  if (progress.common_step) metadata[kCommonStepKey] = std::to_string(*progress.common_step);
  if (const std::optional<ScalerState>& scaler = progress.grad_scaler) {
    metadata["grad_scaler"] = Json{{"scale", scaler->scale},
                                   {"growth_tracker", scaler->growth_tracker},
                                   {"hysteresis_tracker", scaler->hysteresis_tracker}}
                                  .dump();
  }
  return metadata;
}

Progress progress_from(const Metadata& metadata) {
  const auto json = [&](const std::string& key) {
    const auto found = metadata.find(key);
    return found == metadata.end() ? Json()
                                   : parse_json(found->second, fmt::format("key '{}'", key));
  };
  Progress progress;
  for (const Json& group : json("param_groups")) {
    progress.param_groups.push_back({hyperparameters_from(group, Algorithm::adam),
                                     group.at("min_lr"), group.at("lr_mult"), group.at("wd_mult")});
  }
  const Json tensors = json("params");
  for (auto tensor = tensors.begin(); tensor != tensors.end(); ++tensor) {
    progress.tensors[tensor.key()] = {tensor->at("group"), tensor->at("formats"),
                                      tensor->at("step").get<int64_t>()};
  }
  if (const Json step = json(kCommonStepKey); !step.is_null())
    progress.common_step = step.get<int64_t>();
  progress.applied_steps = json("applied_steps");
  progress.seeds = json("seeds").get<std::vector<uint64_t>>();
  if (const Json scaler = json("grad_scaler"); !scaler.is_null()) {
    progress.grad_scaler = {scaler.at("scale"), scaler.at("growth_tracker"),
                            scaler.at("hysteresis_tracker")};
  }
  return progress;
}

// It does not depend on where the arrays lie, so another program may rewrite the container.
// common_step repeats the parameters' steps and is checked against them instead, so it may be null.
std::string checksum_of(const Metadata& metadata, const SavedArrays& arrays) {
  Hasher hash;
  const auto add = [&](const std::string& text) {
    hash.add(std::as_bytes(std::span(text.c_str(), text.size() + 1)));
  };
  for (const auto& [key, value] : metadata) {
    if (key == kChecksumKey || key == kCommonStepKey) continue;
    add(key);
    add(value);
  }
  for (const auto& entry : arrays.headers) {
    add(entry.first);
    add(entry.second.dtype);
    add(to_text(entry.second.shape));
    for_each_piece(entry.second.bytes, [&](size_t offset, std::span<std::byte> piece) {
      arrays.read(entry.first, offset, piece);
      hash.add(piece);
    });
  }
  return hash.hex();
}

void load_from(Engine& engine, const SafetensorsReader& file) {
  const Metadata& metadata = file.metadata();
  if (!metadata.contains(kVersionKey)) throw InputError("it is not an optbench checkpoint");
  if (metadata.at(kVersionKey) != "1")
    throw InputError(fmt::format("it has version {}; this optbench reads version 1",
                                 quote(metadata.at(kVersionKey))));
  const SavedArrays arrays{file.tensors(),
                           [&](const std::string& name, size_t offset, std::span<std::byte> into) {
                             file.read_bytes(file.tensors().at(name), offset, into);
                           }};
  if (!metadata.contains(kChecksumKey) ||
      metadata.at(kChecksumKey) != checksum_of(metadata, arrays)) {
    throw InputError("it is corrupt: its checksum does not match");
  }
  restore(engine, progress_from(metadata), arrays);
}

}  // namespace

void save_checkpoint(const Engine& engine, const std::filesystem::path& path) {
  const std::map<std::string, Region> regions = regions_of(engine);
  SavedArrays arrays{{}, [&](const std::string& name, size_t offset, std::span<std::byte> into) {
                       regions.at(name).read(engine.backend(), offset, into);
                     }};
  std::vector<SafetensorsWriter::Entry> entries;
  for (const auto& [name, region] : regions) {
    arrays.headers[name] = {region.dtype, region.shape, 0, region.bytes()};
    entries.push_back({name, region.dtype, region.shape});
  }
  Metadata metadata;
  try {
    metadata = metadata_of(progress_of(engine));
  } catch (const Json::type_error&) {
    throw InputError(
        fmt::format("cannot save {}: a parameter's name is not UTF-8", quote(path.string())));
  }
  metadata[kChecksumKey] = checksum_of(metadata, arrays);
  SafetensorsWriter writer(path, entries, metadata);
  for (size_t entry = 0; entry < entries.size(); ++entry) {
    for_each_piece(regions.at(entries[entry].name).bytes(),
                   [&](size_t offset, std::span<std::byte> piece) {
                     arrays.read(entries[entry].name, offset, piece);
                     writer.write_bytes(entry, offset, piece);
                   });
  }
  writer.file().replace();
}

void load_checkpoint(Engine& engine, const std::filesystem::path& path) {
  const SafetensorsReader file(path);
  const auto refusal = [&](std::string_view cause) {
    return InputError(fmt::format("cannot load {}: {}", quote(path.string()), printable(cause)));
  };
  try {
    load_from(engine, file);
  } catch (const InputError& error) {
    throw refusal(error.what());
  } catch (const Json::exception& error) {
    throw refusal(error.what());
  }
}

}  // namespace optbench::optim
