// Holds each value of one updated slice to its step bound.
#pragma once

#include "lib/verify/bounds/step_bound.h"
#include "lib/verify/mismatches.h"

namespace optbench::verify {

struct UpdateCounts {
  int64_t asked = 0;
  int64_t visible = 0;
};

struct Tally {
  double worst = 0;
  int64_t unbounded = 0;
  bool decay_seen = false;
  int64_t from_stored = 0;  // weights that fit only an update from the stored moments
  UpdateCounts updates;

  void add(const Tally& other) {
    worst = std::max(worst, other.worst);
    unbounded += other.unbounded;
    from_stored += other.from_stored;
    decay_seen = decay_seen || other.decay_seen;
    updates = {updates.asked + other.updates.asked, updates.visible + other.updates.visible};
  }
};

// One thread's share of the results, and its scratch space.
struct ThreadTally : Tally {
  TileEstimates tile{};
  Estimates param{};
  bool eps_seen = true;        // it is looked for only while this is false
  std::vector<uint8_t> wrong;  // of the current slice; empty while none is
};

// `tensor_amax` has the largest stored magnitudes of the slots with one scale for the tensor.
// With `may_use_stored`, the update may take the moments after they are rounded for storage.
void judge_slice(const StepHeader& header, const StepSlice& slice,
                 const PerSlot<float>& tensor_amax, bool may_use_stored, ThreadTally& tally,
                 Mismatches& mismatches);

}  // namespace optbench::verify
