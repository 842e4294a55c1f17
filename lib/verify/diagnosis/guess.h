// A formula that a failing optimizer may really follow. Guesses explain a failure; they never
// decide one.
#pragma once

#include <functional>

#include "lib/verify/diagnosis/evidence.h"

namespace optbench::verify {

struct Guess {
  // Starts as the formula that the specimen declares.
  explicit Guess(const Specimen& specimen);

  Hyperparameters& values() { return update.values; }
  // Pins the bias correction's betas, so that later changes reach only the moving averages.
  Hyperparameters& fix_correction() { return in_correction.emplace(update.values); }

  reference::Update update;
  double scale;  // of the gradient
  Storage storage;
  subject::Arithmetic arithmetic;
  // The settings that a bias correction uses, where they differ. A beta of 0 leaves it out.
  std::optional<Hyperparameters> in_correction = std::nullopt;
  std::optional<DType> grad_rounding = std::nullopt;
  double update_sign = 1;
  double decay_sign = 1;
  bool decays_parameter = false;  // the decay reads the parameter, not its master
  int mistake = 0;                // numbered from 1 in the rule's file; 0 for none
  bool uses_old_moments = false;
  bool uses_stored_moments = false;
  bool truncates = false;  // values are stored by rounding toward zero
};

// One element of a specimen, as a rule's formula takes it under a guess.
struct GuessedElement {
  // The decay's term, for a weight of `weight`.
  double decay_of(double weight) const {
    return guess.decay_sign * guess.update.values.weight_decay *
           (guess.decays_parameter ? param : weight);
  }
  // The value of moment k that the update takes, once `next` has it.
  double used(size_t k) const {
    if (guess.uses_old_moments) return old.at(k);
    return guess.uses_stored_moments ? stored.at(k).value_or(next.at(k)) : next.at(k);
  }

  const Guess& guess;
  double g;  // scaled and signed
  double p;
  double param;
  PerMoment<double> old = {};
  PerMoment<std::optional<double>> stored = {};  // after the step
  PerMoment<double> next = {};
  // For a rule that reaches over the tensor: the element's place in the specimen, and the direction
  // that the formula gives it.
  size_t index = 0;
  double direction = 0;
};

using Change = std::function<void(Guess&)>;

// The lr, the weight decay, and then the rule's other numeric settings, named as in messages.
std::vector<FieldSpec> numeric_settings(Algorithm algorithm);

using Specimens = std::vector<const Specimen*>;

// The changed formula's largest error over its step bound. The search ends once past `enough`.
double worst_ratio(const Specimens& specimens, const Change& change, double enough);

// The errors of some values near each specimen's first wrong one, over their declared bounds.
class Residuals {
 public:
  Residuals(const Specimens& specimens, size_t elements_each);

  std::vector<double> of(const Change& change) const;
  double squared(const Change& change) const;

 private:
  struct Window {
    const Specimen* specimen;
    Guess declared;
    size_t begin;
    size_t end;
  };

  bool is_thorough_;  // each guess has its own means; a search over thousands of counts cannot
  std::vector<Window> windows_;
  std::vector<double> weights_;  // 1 / bound for each value; 0 where it has no bound
};

}  // namespace optbench::verify
