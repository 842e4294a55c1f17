// The Math of lib/reference/formula.h that makes a guess's mistakes, so that a rule's formula also
// predicts its wrong implementations.
#pragma once

#include "lib/reference/formula.h"
#include "lib/verify/diagnosis/implementations.h"

namespace optbench::verify {

class MistakenMath : public reference::ExactMath {
 public:
  enum Mistake : uint8_t {
    moves_eps = 1,  // into the root, or out of it
    moves_eps_past_correction,
    moves_decay,  // into the gradient, or out of it
    decays_after_update,
    takes_other_branch,
    drops_compensation,
  };

  explicit MistakenMath(const GuessedElement& element);

  // These three hide ExactMath's.
  Value root_plus_eps(Value x, Scalar factor, double eps) const;
  Value root_with_eps(Value x, double eps) const;
  Value either(Scalar margin, Value if_positive, Value otherwise) const;

  // What comes before the formula, and after it. `finish` gives the element its new moments, and
  // returns its new weight.
  double gradient(const GuessedElement& element) const;
  double finish(GuessedElement& element, double update) const;

 private:
  int mistake_;
  bool is_decoupled_;
};

template <template <class> class Formula>
double predict_by(GuessedElement& element) {
  MistakenMath math(element);
  const reference::Update& update = element.guess.update;
  const Formula<MistakenMath> formula(math, update.values, update.t);
  return math.finish(element, formula(math, math.gradient(element)));
}

// The mistakes that follow from a rule's spec and from the Math's operations.
std::vector<KnownCause> mistakes_in_any_formula(const Hyperparameters& declared);

// For a rule whose first two moments have the names of Adam's.
KnownCause as_adam(std::string words);

}  // namespace optbench::verify
