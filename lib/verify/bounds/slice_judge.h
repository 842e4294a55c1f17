// Holds each value of one updated slice to its step bound. The weights of a rule that transforms
// whole matrices have none, and are left to lib/verify/matrix.
#pragma once

#include <map>
#include <set>

#include "lib/verify/bounds/step_bound.h"
#include "lib/verify/mismatches.h"

namespace optbench::verify {

struct UpdateCounts {
  int64_t asked = 0;    // weights whose exact update is not zero
  int64_t visible = 0;  // those whose update is larger than their bound
};

// What the step check has seen so far.
struct Tally {
  double worst = 0;         // the largest error, as a multiple of its bound
  int64_t unbounded = 0;    // values that had no finite bound
  bool decay_seen = false;  // some weight's decay was larger than its bound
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
  bool eps_seen = true;        // while false, each tile is searched for an effect of eps
  std::vector<uint8_t> wrong;  // marks the slice's wrong elements; empty while none is wrong
  // The names of tensors whose weights had no bound in some step, by the reason.
  std::map<std::string_view, std::set<std::string>> unjudged;
};

// `tensor_amax` has the largest stored magnitudes of the slots with one scale for the tensor.
// With `may_use_stored`, the update may take the moments after they are rounded for storage.
void judge_slice(const StepHeader& header, const StepSlice& slice,
                 const PerSlot<float>& tensor_amax, bool may_use_stored, ThreadTally& tally,
                 Mismatches& mismatches);

}  // namespace optbench::verify
