// Mistakes in Muon's momentum. Those in its weights show only in whole matrices.
#include "lib/reference/rules/muon.h"

#include <cmath>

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

// The momentum has the right direction, and a norm of 1.
std::string normalised_momentum(const Specimen& specimen) {
  const reference::Rule<Algorithm::muon, double> muon(specimen.update);
  const std::vector<float>& stored = specimen.after[Slot::momentum_buffer];
  double right_square = 0;
  double stored_square = 0;
  double product = 0;
  for (size_t i = 0; i < stored.size(); ++i) {
    const double right =
        muon(specimen.grad[i], 0, {specimen.before[Slot::momentum_buffer][i]}).moments[0];
    right_square += right * right;
    stored_square += double{stored[i]} * stored[i];
    product += right * stored[i];
  }
  // Rounding the norm and then each quotient to bf16 moves the squared norm by less than this.
  constexpr double kLeeway = 0x1p-6;
  const bool is_parallel = product > (1 - kLeeway) * std::sqrt(right_square * stored_square);
  if (!specimen.is_whole || !is_parallel || std::fabs(stored_square - 1) > kLeeway) return "";
  return "the iteration divides the momentum itself by its norm, in place, as PyTorch 2.13's Muon "
         "does to a bf16 momentum without Nesterov";
}

}  // namespace

Implementations muon_implementations() {
  return {&predict_muon, &muon_mistakes, nullptr, &normalised_momentum};
}

}  // namespace optbench::verify
