#include <fmt/format.h>

#include <cmath>

#include "lib/reference/rounding.h"
#include "lib/verify/diagnosis/implementations.h"

namespace optbench::verify {
namespace {

enum LionMistake : uint8_t {
  blends_new_moment = 1,
  zero_is_positive,
  zero_is_negative,
  zero_keeps_its_sign_bit,
  takes_no_sign,
  decays_after_sign,
  decays_in_gradient,
};

double lion_direction(double blend, int mistake) {
  if (mistake == takes_no_sign) return blend;
  if (blend != 0 || mistake == zero_keeps_its_sign_bit) return std::copysign(1.0, blend);
  if (mistake == zero_is_positive) return 1;
  return mistake == zero_is_negative ? -1 : 0;
}

double predict_lion(GuessedElement& e) {
  const int mistake = e.guess.mistake;
  const Hyperparameters& h = e.guess.update.values;
  const double g = mistake == decays_in_gradient ? e.g + e.decay_of(e.p) : e.g;
  e.next[0] = h.beta2 * e.old[0] + (1 - h.beta2) * g;
  const double blend =
      h.beta1 * (mistake == blends_new_moment ? e.next[0] : e.old[0]) + (1 - h.beta1) * g;
  const double moved = e.p - e.guess.update_sign * h.lr * lion_direction(blend, mistake);
  if (mistake == decays_in_gradient) return moved;
  return moved - h.lr * e.decay_of(mistake == decays_after_sign ? moved : e.p);
}

std::vector<KnownCause> lion_mistakes(const Hyperparameters& h) {
  const auto zero_has = [](const char* sign, int mistake) {
    return own_mistake(
        fmt::format("the sign of zero is taken as {}, so a weight with no gradient and no "
                    "momentum moves by lr at each step",
                    sign),
        mistake);
  };
  std::vector<KnownCause> causes{
      zero_has("+1", zero_is_positive),
      zero_has("-1", zero_is_negative),
      zero_has("its sign bit", zero_keeps_its_sign_bit),
      own_mistake("the moment is updated before the sign is taken, not after", blends_new_moment),
      own_mistake("the update is the blend of the moment and the gradient, not its sign",
                  takes_no_sign),
      own_mistake("decay is applied after the update, so it shrinks the update too",
                  decays_after_sign),
      own_mistake("decay is added to the gradient (L2), not decoupled", decays_in_gradient),
      undeclared_variant("decay is not multiplied by the learning rate", "unscaled-decay"),
      {"beta1 and beta2 are swapped",
       [](Guess& g) { std::swap(g.values().beta1, g.values().beta2); }},
      {"the sign is that of the new moment: beta2 takes the place of beta1",
       [](Guess& g) { g.values().beta1 = g.values().beta2; }}};
  // Least squares cannot find beta1, which shows only through a sign. So the usual ones are tried.
  for (const double beta1 : {0.0, 0.5, 0.8, 0.9, 0.95, 0.98, 0.99})
    causes.push_back({fmt::format("beta1 is {:g}, not {:g}", beta1, h.beta1),
                      [beta1](Guess& g) { g.values().beta1 = beta1; }});
  return causes;
}

std::vector<Formula> lion_formulas(const reference::Update& update, DType math) {
  return {{"lion-pytorch's", [h = update.values, math](Element& e) {
             const auto rounded = [&](float value) { return reference::nearest(math, value); };
             const auto average = [&](double beta) {
               const float old = rounded(e.moments[0] * static_cast<float>(beta));
               return rounded(std::fma(e.g, rounded(static_cast<float>(1 - beta)), old));
             };
             const auto sign = static_cast<float>(lion_direction(average(h.beta1), 0));
             e.p = rounded(e.p * static_cast<float>(1 - h.lr * h.weight_decay)) -
                   static_cast<float>(h.lr) * sign;
             e.moments[0] = average(h.beta2);
           }}};
}

}  // namespace

Implementations lion_implementations() { return {&predict_lion, &lion_mistakes, &lion_formulas}; }

}  // namespace optbench::verify
