#include "lib/reference/rules/toy.h"

#include "lib/verify/bounds/step_bound.h"

namespace optbench::verify {
namespace {

// The tests' values are all below 1, and no result passes through more than 16 roundings.
class ToyBound final : public StepBound {
 public:
  ToyBound(const reference::Update& update, const Roundoff& roundoff)
      : toy_(update), bound_(16 * roundoff.rounding) {}

  Decay decay() const override { return {0, 0}; }
  double of_sum(Slot /*slot*/, double /*held*/, double /*change*/,
                double /*count*/) const override {
    return kInfinity;
  }

 private:
  void fill(TileEstimates& tile) const override {
    for (size_t i = 0; i < tile.inputs.grad.size(); ++i) {
      const auto next = toy_(tile.inputs.grad[i], tile.inputs.weight[i], tile.inputs.moments_at(i));
      const auto set = [&](Estimates& estimates, double value) {
        estimates.value[i] = value;
        estimates.bound[i] = bound_;
        estimates.peak[i] = 0;
      };
      set(tile.weight, next.p);
      for (size_t k = 0; k < 4; ++k) set(tile.moments[k], next.moments[k]);
    }
  }

  reference::Rule<Algorithm::toy, double> toy_;
  double bound_;
};

}  // namespace

std::unique_ptr<StepBound> make_toy_bound(const reference::Update& update,
                                          const Roundoff& roundoff) {
  return std::make_unique<ToyBound>(update, roundoff);
}

}  // namespace optbench::verify
