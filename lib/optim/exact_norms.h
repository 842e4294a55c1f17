// Norms that do not depend on the order of their sums, and so not on threads, back ends or shards.
//
// Each is the root of the exact sum of squares, as the gradient norm is. A sum in double nearly
// always settles that. One that lies too near a rounding boundary is taken again on the host, with
// no rounding.
#pragma once

#include <functional>
#include <span>
#include <vector>

#include "lib/comm/communicator.h"
#include "lib/optim/state_access.h"

namespace optbench::optim {

inline constexpr const char* kSumsGather = "the all-gather of sums";

// The values of one sum that this rank holds.
struct Terms {
  int64_t count = 0;
  ValueSource source = nullptr;
};

class ExactNorms {
 public:
  // Begins `count` sums, and gives this rank's parts of them to be filled in. They start as zeros.
  // `group` has the ranks with the other parts, and is null if there are none.
  std::span<double> begin(int64_t count, comm::Communicator* group);

  // Collective. No term of a rank's part may have met more than `depth` additions, a number that
  // all ranks must agree on. The result lives until the next call.
  std::span<const float> finish(int64_t depth, const std::function<Terms(int64_t sum)>& terms_of);

 private:
  double exact_sum(const Terms& terms) const;

  comm::Communicator* group_ = nullptr;
  std::vector<double> sums_;  // each rank's parts, end to end
  std::vector<float> norms_;
};

}  // namespace optbench::optim
