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
  bool is_whole = false;  // it is all of the logical tensor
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

// Of one tensor's wrong elements, in the first step that failed. Indices are logical.
struct WrongElements {
  std::string tensor;
  int64_t length = 0;
  int64_t count = 0;
  int64_t untouched = 0;  // in every slot
  int64_t still_weights = 0;
  // Widened over the untouched elements beside them, whose updates may be too small to miss.
  int64_t first = kMaxElements;
  int64_t last = 0;
};

class Evidence {
 public:
  // Between sweeps.
  void begin_step();

  // From any thread. `wrong` marks the elements that are beyond their bound; it may be empty.
  void add(const StepHeader& header, const StepSlice& slice, const PerSlot<float>& amax,
           std::span<const uint8_t> wrong);

  // In the order of steps and slices, whatever the threads' timing.
  std::vector<const Specimen*> specimens() const;
  std::vector<WrongElements> wrong_elements() const;

 private:
  static constexpr size_t kSteps = 3;
  static constexpr size_t kSlices = 6;

  void count(const StepSlice& slice, std::span<const uint8_t> wrong);

  std::mutex mutex_;
  std::vector<std::map<size_t, Specimen>> steps_;
  std::map<size_t, WrongElements> tensors_;
};

}  // namespace optbench::verify
