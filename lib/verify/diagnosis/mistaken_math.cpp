#include "lib/verify/diagnosis/mistaken_math.h"

#include <fmt/format.h>

#include "lib/reference/rounding.h"

namespace optbench::verify {

MistakenMath::MistakenMath(const GuessedElement& element)
    : ExactMath(element.guess.in_correction.value_or(element.guess.update.values)),
      mistake_(element.guess.mistake),
      is_decoupled_(
          rule_of(element.guess.update.values).is_decoupled(element.guess.update.values) !=
          (mistake_ == moves_decay)) {
  before = element.old;
  if (element.guess.uses_stored_moments) taken = element.stored;
  if (element.guess.uses_old_moments) std::ranges::copy(element.old, taken.begin());
}

double MistakenMath::root_plus_eps(Value x, Scalar factor, double eps) const {
  if (mistake_ == moves_eps) return ExactMath::root_with_eps(x * factor * factor, eps);
  return ExactMath::root_plus_eps(x, factor,
                                  mistake_ == moves_eps_past_correction ? eps * factor : eps);
}

double MistakenMath::root_with_eps(Value x, double eps) const {
  return mistake_ == moves_eps ? ExactMath::root_plus_eps(x, 1, eps)
                               : ExactMath::root_with_eps(x, eps);
}

double MistakenMath::either(Scalar margin, Value if_positive, Value otherwise) const {
  return ExactMath::either(mistake_ == takes_other_branch ? -margin : margin, if_positive,
                           otherwise);
}

double MistakenMath::gradient(const GuessedElement& element) const {
  return is_decoupled_ ? element.g : element.g + element.decay_of(element.p);
}

double MistakenMath::finish(GuessedElement& element, double update) const {
  const Guess& guess = element.guess;
  const reference::WeightStep step(guess.update);
  double next = element.p - guess.update_sign * update + step.compensation(element.p, before);
  if (is_decoupled_)
    next -= guess.update.values.lr *
            element.decay_of(mistake_ == decays_after_update ? next : element.p);
  element.next = after;
  if (step.compensated)
    element.next.at(*step.compensated) =
        mistake_ == drops_compensation
            ? reference::nearest(guess.storage.format(Slot::param).dtype, static_cast<float>(next))
            : next;
  return next;
}

std::vector<KnownCause> mistakes_in_any_formula(const Hyperparameters& declared) {
  const RuleSpec& rule = rule_of(declared);
  std::vector<KnownCause> causes{
      own_mistake(rule.is_decoupled(declared) ? "decay is added to the gradient (L2), not decoupled"
                                              : "decay is decoupled, not added to the gradient",
                  MistakenMath::moves_decay),
      own_mistake("decay is applied after the update, so it shrinks the update too",
                  MistakenMath::decays_after_update),
      undeclared_variant("decay is not multiplied by the learning rate", "unscaled-decay"),
      own_mistake("eps is on the wrong side of the square root", MistakenMath::moves_eps),
      own_mistake("eps is added before the bias correction, as in TensorFlow",
                  MistakenMath::moves_eps_past_correction)};
  // A field whose default is 0 switches a term on.
  for (const FieldSpec& field : rule.fields) {
    if (field.fallback != 0 || field.of(declared) == 0) continue;
    causes.push_back({fmt::format("{} has no effect", field.name),
                      [&field](Guess& g) { field.set(g.values(), 0); }});
  }
  if (rule.field("beta1") == nullptr) return causes;
  causes.push_back(
      {"the first moment has no bias correction", [](Guess& g) { g.fix_correction().beta1 = 0; }});
  causes.push_back(
      {"the second moment has no bias correction", [](Guess& g) { g.fix_correction().beta2 = 0; }});
  causes.push_back({"there is no bias correction", [](Guess& g) {
                      Hyperparameters& corrected = g.fix_correction();
                      corrected.beta1 = corrected.beta2 = 0;
                    }});
  causes.push_back({"beta1 and beta2 are swapped",
                    [](Guess& g) { std::swap(g.values().beta1, g.values().beta2); }});
  return causes;
}

KnownCause as_adam(std::string words) {
  return {std::move(words), [](Guess& g) { g.values().algorithm = Algorithm::adam; }};
}

}  // namespace optbench::verify
