#include "lib/reference/rules/lamb.h"

#include <fmt/format.h>

#include "lib/verify/bounds/step_bound.h"
#include "lib/verify/diagnosis/implementations.h"
#include "lib/verify/diagnosis/tensor_causes.h"

namespace optbench::verify {
namespace {

using LambRule = reference::Rule<Algorithm::lamb, double>;

enum LambMistake : uint8_t {
  has_no_ratio = 1,
  inverts_ratio,
  norm_lacks_decay,
  decays_outside_ratio,
};

// What multiplies the lr.
double guessed_ratio(const LambRule& rule, const Guess& guess) {
  const reference::TensorMeans& means = *guess.update.means;
  const double weight = std::sqrt(means.weights);
  const bool lacks_decay =
      guess.mistake == norm_lacks_decay || guess.mistake == decays_outside_ratio;
  const double update = lacks_decay ? std::sqrt(means.directions) : rule.rms_of_update(means);
  if (guess.mistake == has_no_ratio) return 1;
  const double ratio = rule.trust_ratio(weight, update, means.elements);
  return guess.mistake == inverts_ratio ? 1 / ratio : ratio;
}

double predict_lamb(GuessedElement& e) {
  const Guess& guess = e.guess;
  const LambRule& rule = rule_of_guess(guess, [&](const reference::Update& update) {
    return LambRule(update, guess.in_correction.value_or(update.values));
  });
  const auto next = rule.direction(e.g, e.old);
  e.next[0] = next.m;
  e.next[1] = next.v;
  e.direction = rule.c1 * e.used(0) / (std::sqrt(e.used(1)) * rule.c2 + rule.eps);
  if (!guess.update.means) return kNoBound;
  const double a = rule.lr * guessed_ratio(rule, guess);
  const bool is_apart = rule.decays_apart || guess.mistake == decays_outside_ratio;
  return e.p - guess.update_sign * a * e.direction -
         (is_apart ? guess.update.values.lr : a) * e.decay_of(e.p);
}

const char* lamb_owner(const std::string& form) {
  if (form == "apex") return "Apex's and timm's";
  return form == "deepspeed" ? "DeepSpeed's and torch-optimizer's" : "bitsandbytes'";
}

std::vector<KnownCause> lamb_mistakes(const Hyperparameters& h) {
  const bool always = h["always_adapt"] != 0;
  const bool averages = h["grad_averaging"] != 0;
  std::vector<KnownCause> causes{
      // The plain guess of no decay would take the trust ratio away too.
      {"weight decay is not applied",
       [](Guess& g) {
         if (std::exchange(g.values().weight_decay, 0) != 0) g.values().set("always_adapt", 1);
       }},
      own_mistake("the trust ratio is not applied", has_no_ratio),
      own_mistake("the trust ratio is upside down: the update's norm over the weight's",
                  inverts_ratio),
      own_mistake("the update's norm leaves out the decay", norm_lacks_decay),
      own_mistake("the decay is applied apart from the update, with no trust ratio",
                  decays_outside_ratio),
      other_means("the trust ratio's norms are taken over this rank's shard only", &take_norms),
      other_setting("a tensor with no weight decay has a trust ratio, which is not declared",
                    "always_adapt", always ? 0 : 1),
      other_setting("the trust ratio is not held to its largest value", "max_ratio", 0),
      other_setting("the trust ratio is not held to its least value", "min_ratio", 0),
      other_setting("the trust ratio is held to 1", "max_ratio", 1),
      other_setting("the weight's norm is not held to its largest value", "max_weight_norm", 0),
      other_setting("the gradient is not clipped to LAMB's own max_grad_norm", "max_grad_norm", 0),
      other_setting(averages ? "the gradient enters the first moment whole, not times 1 - beta1"
                             : "the gradient enters the first moment times 1 - beta1, not whole",
                    "grad_averaging", averages ? 0 : 1),
      undeclared_variant("there is no bias correction", "no-bias-correction")};
  for (const std::string& form : rule_of(h).field("form")->choices)
    causes.push_back({fmt::format("the update follows {} LAMB", lamb_owner(form)),
                      [form](Guess& g) { g.values().choose("form", form); }});
  return causes;
}

std::string lamb_variant(const Hyperparameters& h) {
  return fmt::format("{} LAMB", lamb_owner(h.choice("form")));
}

}  // namespace

Implementations lamb_implementations() {
  return {.predict = &predict_lamb, .mistakes = &lamb_mistakes, .variant = &lamb_variant};
}

}  // namespace optbench::verify
