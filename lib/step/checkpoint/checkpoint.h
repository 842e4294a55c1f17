// An optimizer's state as some program saved it, by logical tensor, whatever the files' layout.
#pragma once

#include <algorithm>
#include <filesystem>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "lib/core/precision.h"

namespace optbench::subject {

// One array of a tensor: its weight, its master or a moment.
struct SavedArray {
  std::string key;  // a slot's name, or the optimizer's own key if no slot has that meaning
  std::optional<Slot> slot;   // empty for a key of the optimizer's own
  Shape shape;                // a factored moment's is not the weight's
  DType saved = DType::fp32;  // of the values in the file, unless they are codes
  SlotFormat format;          // what the optimizer kept it in, as far as the checkpoint says
  int64_t id = 0;             // by which the checkpoint finds it

  int64_t length() const { return element_count(shape); }
};

struct SavedTensor {
  std::string name;
  // False if the name only gives a position, as "#12" does, and so may differ between two files.
  bool has_exact_name = true;
  Shape shape;
  std::optional<size_t> group;   // empty for a weight that no optimizer is known to hold
  std::optional<int64_t> count;  // of its updates
  std::vector<SavedArray> arrays;

  // Each is null if the tensor has no such array.
  const SavedArray* find(Slot slot) const {
    const auto found = std::ranges::find(arrays, std::optional(slot), &SavedArray::slot);
    return found == arrays.end() ? nullptr : &*found;
  }
  const SavedArray* find(const std::string& key) const {
    const auto found = std::ranges::find(arrays, key, &SavedArray::key);
    return found == arrays.end() ? nullptr : &*found;
  }
  // The master if there is one, and else the parameter.
  const SavedArray* weight() const {
    return find(Slot::master) != nullptr ? find(Slot::master) : find(Slot::param);
  }
};

struct SavedGroup {
  size_t optimizer = 0;    // among those of the checkpoint
  Hyperparameters values;  // their algorithm is `unknown` if the keys fit no rule
  // The group's keys that its rule does not have. They may mean a rule that only looks like it.
  std::vector<std::string> foreign_keys;
  std::optional<double> peak_lr;        // the schedule's, where the checkpoint has it
  std::optional<double> largest_beta1;  // if the schedule varies beta1
};

// A count of steps that something other than the optimizer keeps.
struct OtherCount {
  enum class Relation : uint8_t {
    equal,       // it counts the optimizer's updates
    with_skips,  // it also counts the steps that were skipped for an overflow
    at_least,    // it is known only to be no less than the optimizer's
    any_pace,    // the job's own code advances it: at each step, each epoch or each pass
    unrelated    // it can only be compared with itself, in another checkpoint
  };

  std::string source;  // as "trainer_state.json's global_step"
  int64_t value = 0;
  Relation relation = Relation::equal;
  std::optional<size_t> optimizer;  // empty if it concerns each of them
};

struct CheckpointIndex {
  std::filesystem::path place;
  std::string kind;  // as "Hugging Face Trainer" or "DeepSpeed ZeRO-3"
  std::vector<std::filesystem::path> files;
  int ranks = 1;                  // that wrote it
  bool is_state_sharded = false;  // over those ranks
  std::vector<SavedGroup> groups;
  std::vector<SavedTensor> tensors;
  std::vector<SavedTensor> aliases;      // each tied weight again, under its other names
  std::vector<std::string> model_order;  // the weights' names; empty if the files do not keep it
  std::vector<OtherCount> counts;
  std::optional<int64_t> planned_steps;  // of the whole run
  std::optional<double> max_norm;
  // Sentences on what the checkpoint's own records say that it holds, and that is not there.
  std::vector<std::string> missing;
  // What is there and could not be read, and why.
  std::vector<std::pair<std::string, std::string>> unread;
  std::vector<std::string> notes;
};

// Elements [first, first + count) of an array, flattened in row-major order.
struct ArrayRange {
  const SavedArray* array = nullptr;
  int64_t first = 0;
  int64_t count = 0;
};

class Checkpoint {
 public:
  // The most elements that the ranges of one read() may have in all.
  static constexpr int64_t kWindow = int64_t{1} << 23;

  virtual ~Checkpoint() = default;

  const CheckpointIndex& index() const { return index_; }
  // Each range's values, decoded to fp32. They last until the next call. Throws InputError for a
  // damaged file.
  virtual std::vector<std::span<const float>> read(std::span<const ArrayRange> ranges) = 0;

 protected:
  CheckpointIndex index_;
};

}  // namespace optbench::subject
