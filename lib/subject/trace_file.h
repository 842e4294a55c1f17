// One iteration of one rank, as it was recorded.
#pragma once

#include <filesystem>
#include <map>

#include "lib/core/safetensors.h"
#include "lib/subject/step.h"

namespace optbench::subject {

// One of a tensor's saved arrays.
struct SavedArray {
  enum class When : uint8_t { grad, before, after };

  When when = When::grad;
  Slot slot = Slot::param;

  static SavedArray before(Slot slot) { return {When::before, slot}; }
  static SavedArray after(Slot slot) { return {When::after, slot}; }
};

// What a file says of a tensor, beyond its record.
struct SavedTensor {
  std::optional<std::vector<int>> replicas;  // ascending; none if it does not say
  // Of the whole shard's gradient: before any clipping, and as it is saved.
  std::optional<double> grad_sumsq;
  std::optional<double> clipped_sumsq;
  const StoredTensor* grad = nullptr;
  PerSlot<const StoredTensor*> before = {};
  PerSlot<const StoredTensor*> after = {};
};

class TraceFile {
 public:
  // Throws InputError, naming the file and the key, for what is malformed or cannot be judged.
  TraceFile(const std::filesystem::path& path, int64_t iteration, int rank,
            const Variants& variants);

  std::optional<size_t> find(const std::string& name) const;
  const Extent& extent(size_t tensor) const { return *tensors[tensor].extent; }
  // From any thread. A moment that is missing is zeros, and a master that is, the parameter.
  void read(size_t tensor, SavedArray array, int64_t begin, std::span<float> values) const;
  const std::filesystem::path& path() const { return reader_.path(); }

  StepHeader header;
  std::vector<TensorRecord> tensors;  // in the order of their groups, and in their saved shapes
  std::vector<SavedTensor> saved;     // one for each of those
  std::vector<int64_t> counts;        // each one's t, as the file gives it
  int world_size = 1;
  std::string producer;
  std::string run_id;
  bool guards_overflow = false;       // its trainer scales the loss, or takes a norm
  std::vector<std::string> warnings;  // about what was not recorded

 private:
  friend class TraceParser;

  SafetensorsReader reader_;
  std::map<std::string, size_t> positions_;
};

}  // namespace optbench::subject
