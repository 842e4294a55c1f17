// What the step check keeps of its first failures, for the diagnosis.
#pragma once

#include <map>
#include <mutex>

#include "lib/verify/check.h"

namespace optbench::verify {

// A copy of a slice that failed.
struct Specimen {
  int64_t iteration = 0;
  subject::TensorRecord tensor;
  bool is_whole = false;  // the slice is all of the logical tensor
  bool is_updated = false;
  bool skipped = false;
  reference::Update update;
  double loss_scale = 1;
  size_t first_wrong = 0;
  std::vector<float> grad;
  PerSlot<std::vector<float>> before;
  PerSlot<std::vector<float>> after;
  PerSlot<float> amax;
};

// A summary of one tensor's wrong elements, in the first step that failed. Indices are logical.
struct WrongElements {
  std::string tensor;
  int64_t length = 0;
  int64_t count = 0;
  int64_t untouched = 0;      // those that changed in no slot
  int64_t still_weights = 0;  // those whose weight did not change
  // Their range, widened over untouched neighbours, whose updates may be too small to be missed.
  int64_t first = kMaxElements;
  int64_t last = 0;
};

class Evidence {
 public:
  // Call this between sweeps, from one thread.
  void begin_step();

  // Keeps a failed slice, from any thread. `wrong` marks the elements beyond their bound, if any.
  void add(const StepHeader& header, const StepSlice& slice, const PerSlot<float>& amax,
           std::span<const uint8_t> wrong);

  // The kept slices, in the order of steps and slices, whatever the threads' timing.
  std::vector<const Specimen*> specimens() const;
  // By the index of the tensor.
  const std::map<size_t, WrongElements>& wrong_elements() const { return tensors_; }

 private:
  static constexpr size_t kSteps = 3;
  static constexpr size_t kSlices = 6;

  void count(const StepSlice& slice, std::span<const uint8_t> wrong);

  std::mutex mutex_;
  std::vector<std::map<size_t, Specimen>> steps_;
  std::map<size_t, WrongElements> tensors_;
};

// Why the step check failed, or kNoKnownCause. A cause is named only if it accounts for every value
// of the failing slices that it is tried on.
std::string diagnose(const Evidence& evidence);

}  // namespace optbench::verify
