#include "lib/subject/checkpoint/python_checkpoint.h"

#include <fmt/format.h>

#include <cmath>

#include "lib/core/group_json.h"
#include "lib/core/text.h"
#include "lib/step/declared_formats.h"
#include "lib/subject/python/child_process.h"
#include "lib/subject/python/package_command.h"
#include "lib/subject/python/shared_floats.h"

namespace optbench::subject {
namespace {

// Listing a checkpoint of thousands of ranks on a network file system can take many minutes.
constexpr comm::Seconds kReaderTimeout{3600};

template <class T>
std::optional<T> optional_in(const Json& object, const char* key) {
  const auto found = object.find(key);
  return found == object.end() || found->is_null() ? std::optional<T>() : found->get<T>();
}

SavedGroup saved_group(const Json& entry, CheckpointIndex& index) {
  SavedGroup group{.optimizer = entry.value("optimizer", size_t{0}),
                   .values = {.algorithm = Algorithm::unknown},
                   .foreign_keys = entry.value("foreign_keys", std::vector<std::string>()),
                   .peak_lr = optional_in<double>(entry, "peak_lr"),
                   .largest_beta1 = optional_in<double>(entry, "largest_beta1")};
  Json values = entry.at("values");
  // An lr that no job can mean is a finding, and must not hide the group's other settings.
  const Json lr = std::exchange(values["lr"], 0);
  try {
    group.values = hyperparameters_from(values, Algorithm::unknown);
  } catch (const InputError& error) {
    index.unread.emplace_back(fmt::format("the settings of group {}", index.groups.size()),
                              error.what());
  }
  group.values.lr = lr.is_null() ? 0 : parse_real(scalar_text(lr)).value_or(std::nan(""));
  return group;
}

SavedArray saved_array(const Json& entry) {
  SavedArray array{.key = entry.at("key"),
                   .slot = std::nullopt,
                   .shape = entry.at("shape").get<Shape>(),
                   .saved = dtype_named(entry.at("dtype")),
                   .format = {},
                   .id = entry.at("id")};
  for (const Slot slot : kSlots) {
    if (name_of(slot) == array.key) array.slot = slot;
  }
  array.format = declared_format(array.saved, entry.value("storage", Json::object()));
  return array;
}

SavedTensor saved_tensor(const Json& entry) {
  SavedTensor tensor{entry.at("name"),
                     entry.at("exact"),
                     entry.at("shape").get<Shape>(),
                     optional_in<size_t>(entry, "group"),
                     optional_in<int64_t>(entry, "count"),
                     {}};
  for (const Json& array : entry.at("arrays")) tensor.arrays.push_back(saved_array(array));
  return tensor;
}

OtherCount other_count(const Json& entry) {
  OtherCount count{entry.at("source"), entry.at("value"), OtherCount::Relation::at_least,
                   optional_in<size_t>(entry, "optimizer")};
  if (entry.at("relation") == "equal") count.relation = OtherCount::Relation::equal;
  if (entry.at("relation") == "with_skips") count.relation = OtherCount::Relation::with_skips;
  if (entry.at("relation") == "any_pace") count.relation = OtherCount::Relation::any_pace;
  if (entry.at("relation") == "unrelated") count.relation = OtherCount::Relation::unrelated;
  return count;
}

CheckpointIndex index_in(const Json& answer) {
  CheckpointIndex index;
  index.place = answer.at("place").get<std::string>();
  index.kind = answer.at("kind");
  for (const std::string file : answer.at("files")) index.files.emplace_back(file);
  index.ranks = answer.at("ranks");
  index.is_state_sharded = answer.at("is_state_sharded");
  index.planned_steps = optional_in<int64_t>(answer, "planned_steps");
  index.max_norm = optional_in<double>(answer, "max_norm");
  index.missing = answer.at("missing");
  index.notes = answer.at("notes");
  for (const Json& entry : answer.at("unread")) index.unread.emplace_back(entry.at(0), entry.at(1));
  for (const Json& entry : answer.at("groups")) index.groups.push_back(saved_group(entry, index));
  for (const Json& entry : answer.at("tensors")) index.tensors.push_back(saved_tensor(entry));
  for (const Json& entry : answer.at("aliases")) {
    const SavedTensor& owner = index.tensors.at(entry.at(1));
    if (const SavedArray* param = owner.find(Slot::param))
      index.aliases.push_back({entry.at(0), true, owner.shape, {}, {}, {*param}});
  }
  index.model_order = answer.at("model_order");
  for (const Json& entry : answer.at("counts")) index.counts.push_back(other_count(entry));
  return index;
}

class PythonCheckpoint final : public Checkpoint {
 public:
  PythonCheckpoint(const std::filesystem::path& place, std::shared_ptr<ChildProcess> child)
      : name_(quote(place.string())), memory_(kWindow), child_(std::move(child)) {
    const Json request{{"call", "open"},
                       {"path", place.string()},
                       {"memory", memory_.path()},
                       {"floats", kWindow}};
    try {
      index_ = index_in(ask(request));
    } catch (const Json::exception& error) {
      throw InputError(fmt::format("{} is damaged: {}", name_, cause_of(error)));
    }
  }

  std::vector<std::span<const float>> read(std::span<const ArrayRange> ranges) override {
    std::vector<std::span<const float>> values;
    Json listed = Json::array();
    int64_t offset = 0;
    for (const ArrayRange& range : ranges) {
      listed.push_back({range.array->id, range.first, range.count, offset});
      values.emplace_back(memory_.data() + offset, static_cast<size_t>(range.count));
      offset += range.count;
    }
    ask({{"call", "read"}, {"ranges", listed}});
    return values;
  }

 private:
  Json ask(const Json& request) {
    Json answer = parse_json(
        child_->ask(to_json_text(request), kReaderTimeout, "while it read " + name_), "its reader");
    if (answer.contains("refused")) throw InputError(answer["refused"].get<std::string>());
    if (answer.contains("error"))
      throw ResourceError(
          fmt::format("cannot read {}: {}", name_, answer["error"].get<std::string>()));
    return answer;
  }

  std::string name_;
  SharedFloats memory_;
  std::shared_ptr<ChildProcess> child_;
};

}  // namespace

std::unique_ptr<Checkpoint> PythonReader::open(const std::filesystem::path& place) {
  if (child_.use_count() != 1 || !child_->is_alive())
    child_ = std::make_shared<ChildProcess>(
        package_command(python_, "from optbench.checkpoints.server import serve\nserve()"),
        "the Python that reads checkpoints (--subject-python)");
  return std::make_unique<PythonCheckpoint>(place, child_);
}

}  // namespace optbench::subject
