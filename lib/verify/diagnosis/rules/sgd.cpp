#include <cmath>

#include "lib/reference/rounding.h"
#include "lib/verify/diagnosis/implementations.h"

namespace optbench::verify {
namespace {

enum SgdMistake : uint8_t { dampens_first_step = 1, decays_outside_momentum };

double predict_sgd(GuessedElement& e) {
  const Guess& guess = e.guess;
  const Hyperparameters& h = guess.update.values;
  const double outside = guess.mistake == decays_outside_momentum ? h.weight_decay * e.p : 0;
  const double g = e.g + (e.decay_of(e.p) - outside);
  const bool remembers =
      h.momentum != 0 && (guess.update.t > 1 || guess.mistake == dampens_first_step);
  e.next[0] = remembers ? h.momentum * e.old[0] + (1 - h.dampening) * g : g;
  const double direction = h.nesterov ? g + h.momentum * e.used(0) : e.used(0);
  return e.p - guess.update_sign * h.lr * (direction + outside);
}

std::vector<KnownCause> sgd_mistakes(const Hyperparameters& h) {
  return {{h.nesterov ? "Nesterov momentum is not applied" : "the momentum is Nesterov's",
           [](Guess& g) { g.values().nesterov = !g.values().nesterov; }},
          own_mistake(
              "the first step is dampened too: the buffer starts from zero, not from the gradient",
              dampens_first_step),
          {"the momentum buffer is dropped, as on a first step", [](Guess& g) { g.update.t = 1; }},
          own_mistake("decay is applied outside the momentum", decays_outside_momentum)};
}

std::vector<Formula> sgd_formulas(const reference::Update& update, DType math) {
  return {{"PyTorch's", [h = update.values, t = update.t, math](Element& e) {
             const auto rounded = [&](float value) { return reference::nearest(math, value); };
             const auto mu = static_cast<float>(h.momentum);
             const auto w = static_cast<float>(1 - h.dampening);
             const float g = rounded(std::fma(e.p, static_cast<float>(h.weight_decay), e.g));
             float& m = e.moments[0];
             m = t > 1 && mu != 0 ? rounded(std::fma(g, w, rounded(m * mu))) : g;
             e.p = std::fma(h.nesterov ? rounded(std::fma(m, mu, g)) : m, -static_cast<float>(h.lr),
                            e.p);
           }}};
}

}  // namespace

Implementations sgd_implementations() { return {&predict_sgd, &sgd_mistakes, &sgd_formulas}; }

}  // namespace optbench::verify
