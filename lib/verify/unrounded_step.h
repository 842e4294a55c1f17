#pragma once

#include <optional>
#include <vector>

#include "lib/verify/check.h"

namespace optbench::verify {

// The reference's fp32 step from a slice's `before`, with no rounding for storage. It is computed
// once for all the checks that ask for it, and must come before them among a run's observers.
class UnroundedStep final : public subject::StepObserver {
 public:
  explicit UnroundedStep(const RunLayout& layout) : latest_(layout.threads) {}

  void begin_step(const StepHeader& /*header*/) override {
    for (Latest& latest : latest_) latest.slice.reset();
  }

  // For a slice that is updated. The values last until its thread asks for another slice's.
  // A parameter that has a master is left as it was.
  subject::StateView of(const StepHeader& header, const StepSlice& slice) {
    Latest& latest = latest_[slice.thread];
    const Storage& storage = slice.tensor->storage;
    const bool has_master = storage.has(Slot::master);
    if (latest.slice != slice.index) {
      subject::StateView changing = slice.before;
      if (has_master) changing[Slot::param] = {};
      latest.state.assign(storage, changing);
      latest.state.advance(update_of(header, slice), slice.grad);
      latest.slice = slice.index;
    }
    subject::StateView values = latest.state.view();
    if (has_master) values[Slot::param] = slice.before[Slot::param];
    return values;
  }

 private:
  struct Latest {
    std::optional<size_t> slice;
    reference::StoredState state;
  };

  std::vector<Latest> latest_;  // one per thread
};

}  // namespace optbench::verify
