// One rank's file of a recorded step, or of the state between two steps. A state file is read as a
// step in which no tensor has a gradient, and nothing changes.
#pragma once

#include <filesystem>
#include <map>

#include "lib/core/io/safetensors.h"
#include "lib/step/step.h"
#include "lib/step/trace/job_facts.h"

namespace optbench::subject {

// A schedule that ends at zero may round to a slightly negative lr, but not to less than this.
inline constexpr double kLrRoundedFromZero = -1e-15;

// One of a tensor's saved arrays.
struct TraceArray {
  enum class When : uint8_t { grad, before, after };

  When when = When::grad;
  Slot slot = Slot::param;

  static TraceArray before(Slot slot) { return {When::before, slot}; }
  static TraceArray after(Slot slot) { return {When::after, slot}; }
};

// What a file says of a tensor, beyond its TensorRecord.
struct TraceTensor {
  std::optional<std::vector<int>> replicas;  // the ranks with a copy, ascending, if the file says
  bool is_unshared = false;                  // the user says that the rank holds it for itself
  // Sums of squares of the whole shard's gradient: before any clipping, and as it was saved.
  std::optional<double> grad_sumsq;
  std::optional<double> clipped_sumsq;
  const StoredTensor* grad = nullptr;
  // The norm of each of the rows and columns of the shard's gradient, for a rule that needs them.
  const StoredTensor* row_norms = nullptr;
  const StoredTensor* column_norms = nullptr;
  PerSlot<const StoredTensor*> before = {};
  PerSlot<const StoredTensor*> after = {};
  WholeTensor whole = {};  // only in a file that has a `launch`
};

class TraceFile {
 public:
  // Throws InputError, naming the file and the key, for what is malformed or cannot be judged.
  TraceFile(const std::filesystem::path& path, int64_t iteration, int rank,
            const Variants& variants);

  std::optional<size_t> find(const std::string& name) const;
  const Extent& extent(size_t tensor) const { return *tensors[tensor].extent; }
  // Thread-safe. A missing moment reads as zeros, and a missing master as the parameter.
  void read(size_t tensor, TraceArray array, int64_t begin, std::span<float> values) const;
  // A moment that is kept by rows or columns, with a value for each of the shard's. It is zeros if
  // it is missing, and empty if the file has it in another shape.
  std::vector<float> read_lines(size_t tensor, TraceArray array) const;
  std::vector<float> read_all(const StoredTensor& stored) const;
  const std::filesystem::path& path() const { return reader_.path(); }

  StepHeader header;
  std::vector<TensorRecord> tensors;     // in the order of their groups, and in their saved shapes
  std::vector<TraceTensor> saved;        // one for each of `tensors`
  std::vector<int64_t> counts;           // each tensor's step number t, as the file gives it
  std::vector<std::string> why_unknown;  // for each group; it matters if its rule is `unknown`
  int world_size = 1;
  DType compute = DType::fp32;  // the coarsest dtype that the producer saw the model compute in
  std::string producer;
  std::string run_id;
  bool guards_overflow = false;       // the trainer scales the loss or takes a norm
  std::vector<std::string> warnings;  // about what was not recorded
  // Values that no job can intend, such as a negative lr. With any, the update cannot be judged.
  std::vector<std::string> impossible;
  std::vector<std::string> declared_variants;  // those that the file itself declares

  // Only the Python recorder writes the remaining fields.
  int64_t launch = 0;
  int64_t interruptions = 0;    // the loads and declared edits in this launch so far
  bool is_loaded = false;       // this is the first step of a launch, or the first after a load
  bool has_overflowed = false;  // a gradient was not finite when unscaled, even if it is now
  std::optional<IdleClipping> idle_clipping;
  std::vector<AskedSetting> asked;
  // Of other optimizers' gradients that were clipped by the same norm: before that, and after.
  std::pair<double, double> others_sumsq;
  // The signed relative error that PyTorch's way of summing gives the norm of this rank's gradient.
  double norm_error = 0;
  std::string asked_by;  // the setting that gives max_norm, if no clipping call was seen
  std::map<std::string, UnmovedTensor> unmoved;
  // In a state file only: each group's lr, and how many steps the lr scheduler has made.
  std::vector<double> lr;
  std::optional<double> schedule_position;

 private:
  friend class TraceParser;

  SafetensorsReader reader_;
  std::map<std::string, size_t> positions_;
};

}  // namespace optbench::subject
