#include "lib/reference/rules/adafactor.h"

#include <fmt/format.h>

#include "lib/verify/bounds/step_bound.h"
#include "lib/verify/diagnosis/implementations.h"
#include "lib/verify/diagnosis/tensor_causes.h"

namespace optbench::verify {
namespace {

using reference::TensorMeans;
using AdafactorRule = reference::Rule<Algorithm::adafactor, double>;

enum AdafactorMistake : uint8_t { decays_as_the_other_form = 1, decays_the_update };

double predict_adafactor(GuessedElement& e) {
  const Guess& guess = e.guess;
  const AdafactorRule& rule =
      rule_of_guess(guess, [](const reference::Update& update) { return AdafactorRule(update); });
  const TensorMeans* means = guess.update.means.get();
  if (means == nullptr || (rule.is_factored && means->old_rows.empty())) return kNoBound;
  const auto next =
      rule.direction(*means, rule.is_factored ? means->element_at(e.index) : 0, e.g, e.old);
  const double weight = std::sqrt(means->weights);
  const double alpha = rule.alpha(weight);
  e.direction = next.d;
  e.next[0] = next.row;
  e.next[1] = next.column;
  e.next[2] =
      rule.b1 * e.old[2] + rule.w1 * alpha / rule.clipping(std::sqrt(means->directions)) * next.d;
  const double moved = e.p - guess.update_sign * (rule.b1 > 0 ? e.used(2) : e.next[2]);
  const bool by_alpha = rule.adds_eps != (guess.mistake == decays_as_the_other_form);
  return moved - (by_alpha ? alpha : guess.update.values.lr) *
                     e.decay_of(guess.mistake == decays_the_update ? moved : e.p);
}

void swap_rows_and_columns(TensorMeans& means, const TensorMeans& /*shard*/) {
  if (means.rows.size() == means.columns.size()) std::swap(means.rows, means.columns);
}

void take_factors(TensorMeans& means, const TensorMeans& shard) {
  means.rows = shard.rows;
  means.columns = shard.columns;
  means.matrices = shard.matrices;
  means.old_rows = shard.old_rows;
}

std::vector<KnownCause> adafactor_mistakes(const Hyperparameters& h) {
  const bool is_pytorch = h.choice("form") == "pytorch";
  const bool scales = h["scale_parameter"] != 0;
  const bool is_relative = h["relative_step"] != 0;
  return {
      other_setting("the update is not clipped by its RMS", "d", 1e30),
      other_setting(scales ? "the step is not scaled by the weight's RMS"
                           : "the step is scaled by the weight's RMS, which is not declared",
                    "scale_parameter", scales ? 0 : 1),
      other_setting(is_relative ? "the relative step is lost: the lr is not held to 1 / sqrt(t)"
                                : "the lr is held to 1 / sqrt(t), which is not declared",
                    "relative_step", is_relative ? 0 : 1),
      other_setting("the lr does not warm up", "warmup_init", 0),
      other_setting("the weight's RMS is not floored at eps2", "eps2", 0),
      other_setting("the averages keep nothing of earlier steps", "beta2_decay", 0),
      other_means("the weight's RMS is taken over this rank's shard only", &take_weights),
      other_means("the RMS of the weight and of the update are taken over this rank's shard only",
                  &take_norms),
      other_means("the sums over rows or columns are taken over this rank's shard only",
                  &take_factors),
      other_means("every sum is taken over this rank's shard only, as if it were the tensor",
                  [](TensorMeans& means, const TensorMeans& shard) {
                    take_factors(means, shard);
                    take_norms(means, shard);
                  }),
      other_means("rows and columns are swapped: each has the other's sums",
                  &swap_rows_and_columns),
      own_mistake(is_pytorch ? "the decay is scaled by the step size, as transformers' is, and "
                               "not by the lr"
                             : "the decay is scaled by the lr, as PyTorch's is, and not by the "
                               "step size",
                  decays_as_the_other_form),
      own_mistake("decay is applied after the update, so it shrinks the update too",
                  decays_the_update),
      {fmt::format("eps1 and the decay follow {} Adafactor",
                   is_pytorch ? "transformers'" : "PyTorch's"),
       [=](Guess& g) { g.values().choose("form", is_pytorch ? "transformers" : "pytorch"); }}};
}

std::string adafactor_variant(const Hyperparameters& h) {
  if (h.choice("form") == "pytorch" && h["relative_step"] != 0 && h["scale_parameter"] != 0 &&
      h["warmup_init"] == 0 && h.beta1 == 0)
    return "PyTorch's Adafactor";
  return fmt::format("{} Adafactor with {}{}{}",
                     h.choice("form") == "pytorch" ? "PyTorch's" : "transformers'",
                     h["relative_step"] == 0 ? "a given lr"
                     : h["warmup_init"] != 0 ? "a relative step that warms up"
                                             : "a relative step",
                     h["scale_parameter"] != 0 ? " times the weight's RMS" : "",
                     h.beta1 > 0 ? " and momentum" : "");
}

}  // namespace

Implementations adafactor_implementations() {
  return {.predict = &predict_adafactor,
          .mistakes = &adafactor_mistakes,
          .variant = &adafactor_variant};
}

}  // namespace optbench::verify
