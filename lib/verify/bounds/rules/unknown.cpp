// Under a rule that optbench does not know, no value has a bound.
#include <algorithm>

#include "lib/verify/bounds/step_bound.h"

namespace optbench::verify {
namespace {

class UnknownBound final : public StepBound {
 public:
  Decay decay() const override { return {0, 0}; }

  double of_sum(Slot /*slot*/, double /*held*/, double /*change*/,
                double /*count*/) const override {
    return kInfinity;
  }

 private:
  void fill(TileEstimates& tile) const override {
    tile.weight.bound.fill(kNoBound);
    tile.weight.peak.fill(0);
    std::copy_n(tile.inputs.weight, tile.inputs.grad.size(), tile.weight.value.begin());
    tile.moments.fill(tile.weight);
  }
};

}  // namespace

std::unique_ptr<StepBound> make_unknown_bound(const reference::Update& /*update*/,
                                              const Roundoff& /*roundoff*/) {
  return std::make_unique<UnknownBound>();
}

}  // namespace optbench::verify
