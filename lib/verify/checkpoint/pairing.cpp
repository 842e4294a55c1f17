#include "lib/verify/checkpoint/pairing.h"

#include <fmt/format.h>

#include <set>

#include "lib/verify/checkpoint/completeness.h"
#include "lib/verify/job_faults.h"

namespace optbench::verify {
namespace {

using subject::Checkpoint;
using subject::SavedArray;
using subject::SavedTensor;
using Tensors = std::vector<const SavedTensor*>;

// A tensor has two parts that are paired apart: its weights and its moments.
enum class Part : uint8_t { weights, moments };

bool is_in_part(const SavedArray& array, Part part) {
  return (array.slot && is_weight(*array.slot)) == (part == Part::weights);
}

Tensors tensors_with(const Checkpoint& checkpoint, Part part) {
  Tensors tensors;
  for (const auto* listed : {&checkpoint.index().tensors, &checkpoint.index().aliases}) {
    for (const SavedTensor& tensor : *listed) {
      if (std::ranges::any_of(tensor.arrays,
                              [&](const auto& one) { return is_in_part(one, part); }))
        tensors.push_back(&tensor);
    }
  }
  return tensors;
}

// As "model.", if every name begins with that; else empty.
std::string shared_prefix(const Tensors& tensors) {
  std::string prefix = tensors.front()->name.substr(0, tensors.front()->name.find('.') + 1);
  const auto has_it = [&](const SavedTensor* tensor) { return tensor->name.starts_with(prefix); };
  return std::ranges::all_of(tensors, has_it) ? prefix : "";
}

bool differ_by_prefix(const std::string& a, const std::string& b) {
  return a.ends_with("." + b) || b.ends_with("." + a);
}

std::vector<std::string> names_of(const Tensors& tensors) {
  std::vector<std::string> names;
  for (const SavedTensor* tensor : tensors) names.push_back(tensor->name);
  return names;
}

class PartPairing {
 public:
  PartPairing(Checkpoint& first, Checkpoint& second, Part part, CheckpointDifference& found)
      : first_(first),
        second_(second),
        part_(part),
        found_(found),
        left_(tensors_with(first, part)),
        right_(tensors_with(second, part)) {}

  std::vector<TensorPair> pair(bool are_of_one_step, ArrayPrints& prints) {
    if (part_ == Part::weights && (left_.empty() || right_.empty())) {
      if (!left_.empty()) found_.doubts.emplace_back("the second has none of the model's weights");
      if (left_.empty()) found_.not_compared.emplace_back("the weights (the first has none)");
      return {};
    }
    pair_by_name();
    pair_by_ending();
    const size_t named = pairs_.size();
    if (are_of_one_step && !left_.empty() && !right_.empty()) pair_by_values(prints);
    judge_pairs_by_values(std::span(pairs_).subspan(named));
    if (part_ == Part::weights) excuse_copies(prints);
    report_leftovers(are_of_one_step);
    return pairs_;
  }

 private:
  void drop_paired() {
    std::set<const SavedTensor*> paired;
    for (const TensorPair& pair : pairs_) paired.insert({pair.first, pair.second});
    const auto is_paired = [&](const SavedTensor* tensor) { return paired.contains(tensor); };
    std::erase_if(left_, is_paired);
    std::erase_if(right_, is_paired);
  }

  // The prefixes are those that each side's names have, and the other's lack.
  void pair_by_name(const std::string& left_prefix = "", const std::string& right_prefix = "") {
    std::multimap<std::string, const SavedTensor*> by_name;
    for (const SavedTensor* tensor : right_) by_name.emplace(left_prefix + tensor->name, tensor);
    for (const SavedTensor* tensor : left_) {
      const std::string name = right_prefix + tensor->name;
      const auto partner = by_name.lower_bound(name);
      if (partner == by_name.end() || partner->first != name) continue;
      pairs_.push_back({tensor, partner->second});
      by_name.erase(partner);
    }
    drop_paired();
  }

  // A trainer may put its own prefix, such as "model.", before every one of the model's names.
  void pair_by_ending() {
    if (!pairs_.empty() || left_.empty() || right_.empty()) return;
    pair_by_name(shared_prefix(left_), "");
    if (pairs_.empty()) pair_by_name("", shared_prefix(right_));
  }

  // A file may list a tied weight once where another has a copy under each name.
  void excuse_copies(ArrayPrints& prints) {
    std::set<int64_t> lengths;
    std::vector<subject::Lane> lanes;
    for (const SavedTensor* tensor : left_) {
      lengths.insert(tensor->weight()->length());
      lanes.push_back({&first_, tensor->weight()});
    }
    std::vector<const SavedArray*> kept;
    for (const TensorPair& pair : pairs_) {
      if (!lengths.contains(pair.first->weight()->length())) continue;
      kept.push_back(pair.first->weight());
      lanes.push_back({&first_, kept.back()});
    }
    prints.take(lanes);
    std::erase_if(left_, [&](const SavedTensor* tensor) {
      const auto key = prints.key_of(*tensor->weight());
      return key && !tensor->group && std::ranges::any_of(kept, [&](const SavedArray* other) {
               return prints.key_of(*other) == key;
             });
    });
  }

  std::vector<subject::Lane> lanes_of(Checkpoint& checkpoint, const SavedTensor& tensor) const {
    std::vector<subject::Lane> lanes;
    for (const SavedArray& array : tensor.arrays) {
      if (is_in_part(array, part_)) lanes.push_back({&checkpoint, &array});
    }
    return lanes;
  }

  // Any one array that is intact pairs its tensor, so that the others' damage can be named.
  void pair_by_values(ArrayPrints& prints) {
    std::vector<subject::Lane> lanes;
    for (const auto& [checkpoint, tensors] : {std::pair{&first_, &left_}, {&second_, &right_}}) {
      for (const SavedTensor* tensor : *tensors)
        std::ranges::copy(lanes_of(*checkpoint, *tensor), std::back_inserter(lanes));
    }
    prints.take(lanes);
    // A tensor whose arrays are all zero can only be told by its length.
    const auto keys_of = [&](Checkpoint& checkpoint, const SavedTensor& tensor) {
      std::vector<ArrayPrints::Key> keys;
      for (const subject::Lane& lane : lanes_of(checkpoint, tensor)) {
        if (const auto key = prints.key_of(*lane.array)) keys.push_back(*key);
      }
      if (keys.empty()) keys.emplace_back(element_count(tensor.shape), 0);
      return keys;
    };
    std::multimap<ArrayPrints::Key, const SavedTensor*> by_values;
    for (const SavedTensor* tensor : right_) {
      for (const ArrayPrints::Key& key : keys_of(second_, *tensor)) by_values.emplace(key, tensor);
    }
    std::set<const SavedTensor*> taken;
    for (const SavedTensor* tensor : left_) {
      for (const ArrayPrints::Key& key : keys_of(first_, *tensor)) {
        const auto [begin, end] = by_values.equal_range(key);
        const auto partner = std::find_if(
            begin, end, [&](const auto& entry) { return !taken.contains(entry.second); });
        if (partner == end) continue;
        pairs_.push_back({tensor, partner->second});
        taken.insert(partner->second);
        break;
      }
    }
    drop_paired();
  }

  // Whether the positions of each group meet the names in the order of that checkpoint's model, as
  // they do when an optimizer is made from a model's parameters. A converted optimizer's own order
  // is no evidence, since a converter that mixes the names up lists them in the same wrong order.
  static bool follow_order_of(const Checkpoint& model, std::vector<TensorPair> position_and_name) {
    std::map<std::string, size_t> places;
    for (const std::string& name : model.index().model_order) places.emplace(name, places.size());
    std::ranges::sort(position_and_name, {}, &TensorPair::first);
    std::map<std::optional<size_t>, size_t> reached;  // by group
    return std::ranges::all_of(position_and_name, [&](const TensorPair& pair) {
      const auto place = places.find(pair.second->name);
      return place != places.end() &&
             std::exchange(reached[pair.first->group], place->second) <= place->second;
    });
  }

  // Equal values show that nothing was lost, but not that each is under the right tensor.
  void judge_pairs_by_values(std::span<const TensorPair> pairs) {
    std::vector<TensorPair> position_and_name;
    std::vector<std::string> renamed;
    for (const auto& [a, b] : pairs) {
      if (a->has_exact_name != b->has_exact_name) {
        position_and_name.push_back(a->has_exact_name ? TensorPair{b, a} : TensorPair{a, b});
      } else if (!differ_by_prefix(a->name, b->name)) {
        renamed.push_back(fmt::format("{} (in the second, {})", a->name, b->name));
      }
    }
    if (!renamed.empty())
      found_.doubts.push_back(fmt::format("the {} of {} are under another name",
                                          part_ == Part::weights ? "weights" : "moments",
                                          tensors_in_words(renamed)));
    if (position_and_name.empty()) return;
    if (follow_order_of(first_, position_and_name) || follow_order_of(second_, position_and_name)) {
      add_once(
          "one of them has positions for names, so tensors were paired by their values; the "
          "positions meet the names in the model's order",
          found_.notes);
    } else {
      add_once(
          "one of them has positions for names, and their values do not meet the names in a saved "
          "model's order: tensors were swapped, or the optimizer had them in another order",
          found_.doubts);
    }
  }

  void report_leftovers(bool are_of_one_step) {
    const auto is_position = [](const SavedTensor* tensor) { return !tensor->has_exact_name; };
    const bool has_positions =
        std::ranges::any_of(left_, is_position) || std::ranges::any_of(right_, is_position);
    const auto elements_of = [](const Tensors& tensors) {
      std::multiset<int64_t> lengths;
      for (const SavedTensor* tensor : tensors) lengths.insert(element_count(tensor->shape));
      return lengths;
    };
    // Parts that are cut otherwise, such as buckets, have no equal even if nothing was lost.
    const bool cannot_pair = !are_of_one_step
                                 ? has_positions || pairs_.empty()
                                 : has_positions && elements_of(left_) != elements_of(right_);
    if (!left_.empty() && !right_.empty() && cannot_pair) {
      found_.doubts.push_back(fmt::format("{} of the first cannot be paired with {} of the second",
                                          tensors_in_words(names_of(left_)),
                                          tensors_in_words(names_of(right_))));
      return;
    }
    report_only_in(left_, true);
    // A tensor gains its state at its first gradient, which may come at any step.
    if (are_of_one_step) report_only_in(right_, false);
  }

  void report_only_in(const Tensors& tensors, bool is_first) {
    std::vector<std::string> untrained;
    for (const SavedTensor* tensor : tensors) {
      if (part_ == Part::weights && !tensor->group && !is_first) {
        untrained.push_back(tensor->name);
        continue;
      }
      found_.add({is_first ? "missing" : "added", tensor->name, "",
                  fmt::format("the {} of {} are only in the {}",
                              part_ == Part::weights ? "weights" : "moments", tensor->name,
                              is_first ? "first" : "second")});
    }
    if (!untrained.empty())
      found_.notes.push_back("only the second has " + tensors_in_words(untrained));
  }

  Checkpoint& first_;
  Checkpoint& second_;
  Part part_;
  CheckpointDifference& found_;
  Tensors left_;  // of the first, those that have no partner yet
  Tensors right_;
  std::vector<TensorPair> pairs_;
};

void pair_moments(const TensorPair& pair, Pairing& pairing, CheckpointDifference& found) {
  const auto lacking = [&](const char* kind, const SavedArray& array, const char* holder) {
    found.add({kind, pair.name(), array.key,
               fmt::format("{} of {} is only in the {}", array.key, pair.name(), holder)});
  };
  for (const SavedArray& array : pair.first->arrays) {
    if (!is_in_part(array, Part::moments)) continue;
    if (const SavedArray* other = pair.second->find(array.key)) {
      pairing.arrays.push_back({pair, &array, other});
    } else {
      lacking("missing", array, "first");
    }
  }
  for (const SavedArray& array : pair.second->arrays) {
    if (is_in_part(array, Part::moments) && pair.first->find(array.key) == nullptr)
      lacking("added", array, "second");
  }
}

}  // namespace

Pairing pair_tensors(Checkpoint& first, Checkpoint& second, bool are_of_one_step,
                     ArrayPrints& prints, CheckpointDifference& found) {
  Pairing pairing;
  pairing.states = PartPairing(first, second, Part::moments, found).pair(are_of_one_step, prints);
  for (const TensorPair& pair : pairing.states) pair_moments(pair, pairing, found);
  for (const TensorPair& pair :
       PartPairing(first, second, Part::weights, found).pair(are_of_one_step, prints)) {
    // An fp32 parameter is its own master, so one format's master may be another's parameter.
    const auto& [a, b] = pair;
    pairing.arrays.push_back({pair, a->weight(), b->weight()});
    const SavedArray* param = a->find(Slot::param);
    const SavedArray* other = b->find(Slot::param);
    if (param != nullptr && other != nullptr && param->saved == other->saved &&
        (param != a->weight() || other != b->weight()))
      pairing.arrays.push_back({pair, param, other});
  }
  return pairing;
}

}  // namespace optbench::verify
