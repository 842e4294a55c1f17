#include "lib/step/trace/shared_tensors.h"

#include <algorithm>
#include <functional>
#include <numeric>
#include <string_view>

namespace optbench::subject {
namespace {

// Every sample begins with the tensor's first block.
constexpr int64_t kHashedValues = 256;

std::vector<float> first_values(const TraceFile& file, size_t tensor, TraceArray array) {
  std::vector<float> values(
      static_cast<size_t>(std::min(kHashedValues, file.extent(tensor).saved())));
  file.read(tensor, array, 0, values);
  return values;
}

size_t hash_of(const std::vector<float>& values) {
  const std::string_view bytes(reinterpret_cast<const char*>(values.data()),
                               values.size() * sizeof(float));
  return std::hash<std::string_view>{}(bytes) | 1U;
}

bool all_equal(const std::vector<float>& values, float value) {
  return std::ranges::all_of(values, [&](float other) { return other == value; });
}

bool is_open(const TraceFile& file, size_t tensor) {
  return file.launch > 0 && file.world_size > 1 && !file.saved[tensor].replicas;
}

}  // namespace

void SharedTensors::add(const TraceFile& file, const LedgerFile* ledger) {
  const bool has_loss =
      ledger != nullptr && !ledger->loss_factors.empty() && ledger->loss_factors.back();
  for (size_t index = 0; index < file.tensors.size(); ++index) {
    const Key key{file.launch, file.tensors[index].name};
    may_be_split_ = may_be_split_ || !is_open(file, index);
    if (!is_open(file, index) || groups_.contains(key)) continue;
    const std::vector<float> weights = first_values(file, index, TraceArray::before(Slot::param));
    const std::vector<float> gradient = first_values(file, index, {});
    const bool is_constant = weights.empty() || all_equal(weights, weights.front());
    const Marks& marks = open_[key].emplace_back(
        Marks{file.header.rank, file.extent(index).shape(), is_constant ? 0 : hash_of(weights),
              all_equal(gradient, 0) ? 0 : hash_of(gradient), has_loss});
    models_[marks.rank] += marks.weights * (std::hash<std::string>{}(key.second) | 1U);
  }
}

std::vector<int> SharedTensors::groups_of(const std::vector<Marks>& marks) const {
  const auto are_alike = [&](const Marks& a, const Marks& b) {
    const bool have_equal_weights = a.weights == b.weights && a.has_loss == b.has_loss &&
                                    (a.weights != 0 || models_.at(a.rank) == models_.at(b.rank));
    return a.shape == b.shape &&
           (have_equal_weights || (a.gradient != 0 && a.gradient == b.gradient));
  };
  std::vector<int> groups;
  for (const Marks& own : marks) {
    const auto first =
        std::ranges::find_if(marks, [&](const Marks& other) { return are_alike(own, other); });
    groups.push_back(first->rank == own.rank ? own.rank
                                             : groups[static_cast<size_t>(first - marks.begin())]);
  }
  return groups;
}

bool SharedTensors::settle() {
  bool are_apart = !may_be_split_ && models_.size() > 1;
  bool has_model = false;
  for (const auto& [key, marks] : open_) {
    // A tensor that no module holds may be a rank's share of flat masters.
    has_model = has_model || !key.second.starts_with("unnamed.");
    const std::vector<int> groups = groups_of(marks);
    are_apart = are_apart && marks.size() == models_.size();
    for (size_t index = 0; index < marks.size(); ++index) {
      groups_[key][marks[index].rank] = groups[index];
      are_apart = are_apart && groups[index] == marks[index].rank &&
                  marks[index].shape == marks[0].shape &&
                  marks[index].has_loss == marks[0].has_loss;
    }
  }
  open_.clear();
  models_.clear();
  may_be_split_ = false;
  return are_apart && has_model;
}

void SharedTensors::complete(TraceFile& file) const {
  for (size_t index = 0; index < file.tensors.size(); ++index) {
    const auto groups = groups_.find({file.launch, file.tensors[index].name});
    if (!is_open(file, index) || groups == groups_.end()) continue;
    const auto own = groups->second.find(file.header.rank);
    if (own == groups->second.end()) continue;
    std::vector<int>& replicas = file.saved[index].replicas.emplace();
    for (const auto& [rank, group] : groups->second) {
      if (group == own->second) replicas.push_back(rank);
    }
  }
}

}  // namespace optbench::subject
