// Mistakes in Muon's momentum. Those in its weights show only in whole matrices.
#include "lib/verify/diagnosis/implementations.h"

namespace optbench::verify {
namespace {

enum MuonMistake : uint8_t { decays_in_momentum = 1, keeps_the_blend, starts_from_gradient };

double predict_muon(GuessedElement& e) {
  const int mistake = e.guess.mistake;
  const Hyperparameters& h = e.guess.update.values;
  const double w = h["sums_gradients"] != 0 ? 1 : 1 - h.momentum;
  const double g = mistake == decays_in_momentum ? e.g + e.decay_of(e.p) : e.g;
  e.next[0] = h.momentum * e.old[0] + w * g;
  if (mistake == keeps_the_blend) e.next[0] = h.momentum * e.next[0] + w * g;
  if (mistake == starts_from_gradient && e.guess.update.t == 1) e.next[0] = g;
  return e.p;
}

std::vector<KnownCause> muon_mistakes(const Hyperparameters& h) {
  const bool sums = h["sums_gradients"] != 0;
  return {own_mistake("the momentum starts from the first gradient, not from zero",
                      starts_from_gradient),
          {sums ? "the momentum is an average, not a sum of the gradients"
                : "the momentum is a sum of the gradients, as Moonlight's is, not an average",
           [sums](Guess& g) { g.values().set("sums_gradients", sums ? 0 : 1); }},
          own_mistake("decay is added to the gradient (L2), not decoupled", decays_in_momentum),
          own_mistake("Nesterov's blend overwrites the momentum", keeps_the_blend)};
}

}  // namespace

Implementations muon_implementations() { return {&predict_muon, &muon_mistakes}; }

}  // namespace optbench::verify
