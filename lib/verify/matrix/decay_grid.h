// An iteration in 16 bits ends in a 16-bit matrix. So once the right decay is taken out of the
// change of fp32 weights, the rest lies on a 16-bit grid, and with a wrong decay it does not. That
// tells decays apart which are far smaller than the iteration's own error.
#pragma once

#include <optional>
#include <span>

namespace optbench::verify {

class DecayGrid {
 public:
  // The grid on which the changes lie under one of the `decays`, each a share of the weight, once
  // they are divided by one of the `units`. Empty if there is none, as after an fp32 iteration.
  // The weights must outlive the result.
  static std::optional<DecayGrid> find(std::span<const float> old_weights,
                                       std::span<const float> new_weights,
                                       std::span<const double> units,
                                       std::span<const double> decays);

  bool rules_out(double decay) const;

 private:
  DecayGrid(std::span<const float> old_weights, std::span<const float> new_weights, double unit,
            int mantissa_bits)
      : old_(old_weights), new_(new_weights), unit_(unit), mantissa_bits_(mantissa_bits) {}

  // Among the changes that are known well enough to tell; empty if there are too few of those.
  std::optional<double> share_on_grid(double decay) const;

  std::span<const float> old_;
  std::span<const float> new_;
  double unit_;
  int mantissa_bits_;
};

}  // namespace optbench::verify
