// Only Muon's momentum has a bound for each element. Its weights are judged a matrix at a time.
#include "lib/reference/rules/muon.h"

#include "lib/core/host/vectorised.h"
#include "lib/verify/bounds/step_bound.h"

namespace optbench::verify {
namespace {

struct MuonTerms {
  MuonTerms(const reference::Update& update, const Roundoff& errors)
      : muon(update), roundoff(errors), momentum(errors.of_average(update.values.momentum)) {
    // A sum takes the gradient as it is.
    if (update.values["sums_gradients"] != 0) momentum.new_value = 0;
  }

  reference::Rule<Algorithm::muon, double> muon;
  Roundoff roundoff;
  Roundoff::Average momentum;
};

OPTBENCH_VECTORISED void estimate_muon(const MuonTerms t, const TileInputs in,
                                       TileEstimates* __restrict out) {
  for (size_t i = 0; i < in.grad.size(); ++i) {
    const double old = in.moments[0][i];
    const auto next = t.muon(in.grad[i], in.weight[i], in.moments_at(i));
    const double g_error = t.roundoff.of_gradient(t.muon.gradient, in.grad[i], 0, 0);
    out->weight.value[i] = next.p;
    out->weight.bound[i] = kNoBound;
    out->weight.peak[i] = 0;
    out->moments[0].value[i] = next.moments[0];
    out->moments[0].bound[i] =
        t.roundoff.of_averaged(t.momentum, t.muon.w, old, next.g, g_error, next.moments[0]);
    out->moments[0].peak[i] = std::fabs(next.g) + g_error + std::fabs(old);
  }
}

class MuonBound final : public StepBound {
 public:
  MuonBound(const reference::Update& update, const Roundoff& roundoff) : t_(update, roundoff) {}

  Decay decay() const override { return {0, 0}; }

  double of_sum(Slot slot, double held, double change, double count) const override {
    const Roundoff& r = t_.roundoff;
    if (is_weight(slot)) return kInfinity;
    return r.of_flushes(count) +
           r.of_summed_average(t_.momentum, t_.muon.w, r.of_summed_gradient(), held, change);
  }

 private:
  void fill(TileEstimates& tile) const override { estimate_muon(t_, tile.inputs, &tile); }

  MuonTerms t_;
};

}  // namespace

std::unique_ptr<StepBound> make_muon_bound(const reference::Update& update,
                                           const Roundoff& roundoff) {
  return std::make_unique<MuonBound>(update, roundoff);
}

}  // namespace optbench::verify
