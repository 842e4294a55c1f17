// A formula that a failing optimizer may really follow. Guesses explain a failure; they never
// decide one.
#pragma once

#include <functional>

#include "lib/verify/diagnosis/evidence.h"

namespace optbench::verify {

struct Guess {
  // What the specimen declares.
  explicit Guess(const Specimen& specimen);

  Hyperparameters& values() { return update.values; }

  reference::Update update;
  double scale;  // of the gradient
  Storage storage;
  subject::Arithmetic arithmetic;
  // Of the bias corrections, where they are not the averages'. 0 leaves a correction out.
  std::optional<double> correction_beta1 = std::nullopt;
  std::optional<double> correction_beta2 = std::nullopt;
  std::optional<DType> grad_rounding = std::nullopt;
  double update_sign = 1;
  double decay_sign = 1;
  bool decays_parameter = false;  // in place of its master
  bool eps_in_root = false;
  bool decays_after_update = false;
  bool decays_outside_momentum = false;  // SGD
  bool dampens_first_step = false;
  bool uses_old_moments = false;
  bool uses_stored_moments = false;
  bool truncates = false;
};

using Change = std::function<void(Guess&)>;
using Specimens = std::vector<const Specimen*>;

// The largest error of the changed formula over its step bound. It stops once that is past
// `enough`.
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

  std::vector<Window> windows_;
  std::vector<double> weights_;  // 0 where there is no bound
};

}  // namespace optbench::verify
