#include "lib/verify/diff/trace_pair.h"

#include <fmt/format.h>

#include "lib/core/group_json.h"

namespace optbench::verify {
namespace {

bool can_be_compared(const TracePair& traces, const ShardPair& shards) {
  const std::string& name = shards.first_tensor().name;
  const subject::Extent& a = shards.first.extent(shards.in_first);
  const subject::Extent& b = shards.second.extent(shards.in_second);
  if (overlaps(a, b).empty()) return false;
  // Such a shard's elements are known only against the same shard's.
  const size_t unplaced = traces.first.unplaced.count(name) + traces.second.unplaced.count(name);
  if (unplaced == 1 || (unplaced == 2 && a.offset() != b.offset())) return false;
  const bool is_private =
      traces.first.private_tensors.contains(name) || traces.second.private_tensors.contains(name);
  return !is_private || (shards.first.header.rank == shards.second.header.rank &&
                         shards.first.world_size == shards.second.world_size);
}

void add_saved_tensors(const subject::TraceFile& file, std::set<std::string>& names) {
  for (const subject::TensorRecord& tensor : file.tensors) {
    if (tensor.extent->saved() > 0) names.insert(tensor.name);
  }
}

}  // namespace

std::string SettingPair::text(const std::string& tensor) const {
  return fmt::format("for {}, {} is {} in the first and {} in the second", tensor, name,
                     first.dump(), second.dump());
}

std::optional<SettingPair> differing_setting(const ShardPair& shards) {
  const subject::StepHeader& a = shards.first.header;
  const subject::StepHeader& b = shards.second.header;
  std::vector<SettingPair> settings{
      {"skipped", a.skipped, b.skipped},
      {"whether it has a gradient", !shards.first_tensor().frozen, !shards.second_tensor().frozen}};
  if (a.updates(shards.in_first) && b.updates(shards.in_second)) {
    const Json x = to_json(a.groups[shards.first_tensor().group]);
    const Json y = to_json(b.groups[shards.second_tensor().group]);
    settings.push_back({"step", a.steps[shards.in_first], b.steps[shards.in_second]});
    settings.push_back({"optimizer", x["optimizer"], y["optimizer"]});
    for (auto entry = x.begin(); entry != x.end(); ++entry)
      settings.push_back({entry.key(), *entry, y.value(entry.key(), Json())});
    settings.push_back({"variants", a.variants.declared(), b.variants.declared()});
  }
  for (const SettingPair& setting : settings) {
    if (setting.first != setting.second) return setting;
  }
  return std::nullopt;
}

std::vector<int64_t> TracePair::shared_steps() const {
  std::vector<int64_t> steps;
  for (const auto& entry : second.files()) {
    if (first.files().contains(step_in_first(entry.first))) steps.push_back(entry.first);
  }
  return steps;
}

std::set<std::string> TracePair::visit(int64_t step,
                                       const std::function<void(const ShardPair&)>& see) const {
  std::set<std::string> saved;
  std::set<std::string> paired;
  for (const auto& own : first.files().at(step_in_first(step))) {
    const std::shared_ptr<const subject::TraceFile> a = first.open(step_in_first(step), own.first);
    add_saved_tensors(*a, saved);
    for (const auto& other : second.files().at(step)) {
      const std::shared_ptr<const subject::TraceFile> b = second.open(step, other.first);
      add_saved_tensors(*b, saved);
      for (size_t here = 0; here < b->tensors.size(); ++here) {
        const std::optional<size_t> there = a->find(b->tensors[here].name);
        if (!there || !can_be_compared(*this, {*a, *there, *b, here})) continue;
        paired.insert(b->tensors[here].name);
        see({*a, *there, *b, here});
      }
    }
  }
  std::erase_if(saved, [&](const std::string& name) { return paired.contains(name); });
  return saved;
}

}  // namespace optbench::verify
