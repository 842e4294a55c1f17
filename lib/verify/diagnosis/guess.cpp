#include "lib/verify/diagnosis/guess.h"

#include <cmath>

#include "lib/reference/rounding.h"
#include "lib/verify/bounds/storage_bound.h"

namespace optbench::verify {
namespace {

class Prediction {
 public:
  Prediction(const Guess& guess, const Specimen& specimen)
      : guess_(guess),
        h_(guess.update.values),
        specimen_(specimen),
        weight_(specimen.tensor.storage.weight()),
        first_correction_(correction(guess.correction_beta1.value_or(h_.beta1))),
        second_correction_(correction(guess.correction_beta2.value_or(h_.beta2))) {}

  PerSlot<double> at(size_t i) const {
    float grad = specimen_.grad[i];
    if (guess_.grad_rounding) reference::round_nearest(*guess_.grad_rounding, {&grad, 1});
    const double g = grad * (h_.maximize ? -guess_.scale : guess_.scale);
    const double p = specimen_.before[weight_][i];
    PerSlot<double> next;
    next[weight_] = h_.algorithm == Algorithm::adam ? adam(i, g, p, next) : sgd(i, g, p, next);
    return next;
  }

 private:
  double correction(double beta) const {
    return h_.bias_correction ? 1 - reference::integer_power(beta, guess_.update.t) : 1;
  }

  double old(Slot slot, size_t i) const {
    return specimen_.before[slot].empty() ? 0 : specimen_.before[slot][i];
  }

  double decay_of(size_t i, double p) const {
    return guess_.decay_sign * h_.weight_decay *
           (guess_.decays_parameter ? old(Slot::param, i) : p);
  }

  double used(Slot slot, size_t i, const PerSlot<double>& next) const {
    if (guess_.uses_old_moments) return old(slot, i);
    const bool is_stored = guess_.uses_stored_moments && !specimen_.after[slot].empty();
    return is_stored ? specimen_.after[slot][i] : next[slot];
  }

  double adam(size_t i, double g, double p, PerSlot<double>& next) const {
    if (!h_.decoupled_weight_decay) g += decay_of(i, p);
    next[Slot::exp_avg] = h_.beta1 * old(Slot::exp_avg, i) + (1 - h_.beta1) * g;
    next[Slot::exp_avg_sq] = h_.beta2 * old(Slot::exp_avg_sq, i) + (1 - h_.beta2) * g * g;
    next[Slot::max_exp_avg_sq] = std::max(old(Slot::max_exp_avg_sq, i), next[Slot::exp_avg_sq]);
    const double v =
        used(h_.amsgrad ? Slot::max_exp_avg_sq : Slot::exp_avg_sq, i, next) / second_correction_;
    const double d = guess_.eps_in_root ? std::sqrt(v + h_.eps) : std::sqrt(v) + h_.eps;
    const double update =
        guess_.update_sign * h_.lr / first_correction_ * used(Slot::exp_avg, i, next) / d;
    const double decay = decay_of(i, guess_.decays_after_update ? p - update : p);
    return p - update - (h_.decoupled_weight_decay ? h_.lr * decay : 0);
  }

  double sgd(size_t i, double g, double p, PerSlot<double>& next) const {
    const double outside = guess_.decays_outside_momentum ? h_.weight_decay * p : 0;
    g += decay_of(i, p) - outside;
    const bool remembers = h_.momentum != 0 && (guess_.update.t > 1 || guess_.dampens_first_step);
    next[Slot::momentum_buffer] =
        remembers ? h_.momentum * old(Slot::momentum_buffer, i) + (1 - h_.dampening) * g : g;
    const double buffer = used(Slot::momentum_buffer, i, next);
    return p - guess_.update_sign * h_.lr *
                   ((h_.nesterov ? g + h_.momentum * buffer : buffer) + outside);
  }

  const Guess& guess_;
  const Hyperparameters& h_;
  const Specimen& specimen_;
  Slot weight_;
  double first_correction_;
  double second_correction_;
};

bool is_predicted(const Specimen& specimen, Slot slot) {
  const Storage& storage = specimen.tensor.storage;
  return storage.has(slot) && (slot != Slot::param || storage.weight() == slot);
}

// Calls visit(slot, index, predicted, bound) for a tile, slot by slot.
template <class Visit>
void visit_tile(const Guess& guess, const Specimen& specimen, size_t begin, Visit visit) {
  reference::Update update = guess.update;
  update.gradient_scale = static_cast<float>(std::clamp(guess.scale, -1e38, 1e38));
  subject::StateView before;
  for (const Slot slot : kSlots) before[slot] = specimen.before[slot];
  const TileInputs inputs = tile_inputs(specimen.tensor.storage, specimen.grad, before, begin);
  TileEstimates tile{};
  StepBound(update, guess.arithmetic.math, guess.arithmetic.scaling).estimate(inputs, tile);
  const Prediction prediction(guess, specimen);
  for (size_t i = 0; i < inputs.grad.size(); ++i) {
    const PerSlot<double> next = prediction.at(begin + i);
    for (const Slot slot : kSlots) {
      if (is_predicted(specimen, slot)) estimates_of(slot, tile).value[i] = next[slot];
    }
  }
  for (const Slot slot : kSlots) {
    if (!is_predicted(specimen, slot)) continue;
    Estimates& estimates = estimates_of(slot, tile);
    const std::array<double, kTileLength> unstored = estimates.bound;
    const auto stored = std::span(specimen.after[slot]).subspan(begin, inputs.grad.size());
    widen_for_storage(guess.storage.format(slot), guess.arithmetic, slot, stored,
                      specimen.amax[slot], estimates);
    for (size_t i = 0; i < stored.size(); ++i) {
      const bool grew = guess.truncates && std::fabs(stored[i]) > std::fabs(estimates.value[i]);
      visit(slot, begin + i, estimates.value[i], grew ? unstored[i] : estimates.bound[i]);
    }
  }
}

}  // namespace

Guess::Guess(const Specimen& specimen)
    : update(specimen.update),
      scale(specimen.update.gradient_scale),
      storage(specimen.tensor.storage),
      arithmetic(specimen.tensor.arithmetic) {}

double worst_ratio(const Specimens& specimens, const Change& change, double enough) {
  double worst = 0;
  for (const Specimen* specimen : specimens) {
    Guess guess(*specimen);
    change(guess);
    size_t bounded = 0;
    size_t all = 0;
    const auto weigh = [&](Slot slot, size_t i, double predicted, double bound) {
      const float actual = specimen->after[slot][i];
      ++all;
      if (std::isfinite(predicted) != std::isfinite(actual)) worst = kInfinity;
      if (!std::isfinite(predicted + bound + actual)) return;
      ++bounded;
      worst = std::max(worst, std::fabs(actual - predicted) / bound);
    };
    for (size_t begin = 0; begin < specimen->grad.size() && worst <= enough; begin += kTileLength)
      visit_tile(guess, *specimen, begin, weigh);
    // A guess that leaves much without a bound would fit anything.
    if (8 * bounded < 7 * all) return kInfinity;
  }
  return worst;
}

Residuals::Residuals(const Specimens& specimens, size_t elements_each) {
  for (const Specimen* specimen : specimens) {
    const size_t tile = specimen->first_wrong / kTileLength * kTileLength;
    const size_t begin = elements_each < kTileLength ? specimen->first_wrong : tile;
    const size_t end = std::min({begin + elements_each, tile + kTileLength, specimen->grad.size()});
    const Window& window = windows_.emplace_back(Window{specimen, Guess(*specimen), begin, end});
    PerSlot<std::vector<double>> bounds;
    visit_tile(window.declared, *specimen, tile,
               [&](Slot slot, size_t, double, double bound) { bounds[slot].push_back(bound); });
    for (size_t i = begin; i < end; ++i) {
      for (const Slot slot : kSlots) {
        if (!is_predicted(*specimen, slot)) continue;
        // A bound near zero, where all is zero, says nothing of another formula's error.
        const double bound = bounds[slot][i - tile] + 0x1p-24 * std::fabs(specimen->after[slot][i]);
        weights_.push_back(std::isfinite(bound) ? 1 / bound : 0);
      }
    }
  }
}

std::vector<double> Residuals::of(const Change& change) const {
  std::vector<double> errors;
  errors.reserve(weights_.size());
  for (const Window& window : windows_) {
    Guess guess = window.declared;
    change(guess);
    const Prediction prediction(guess, *window.specimen);
    for (size_t i = window.begin; i < window.end; ++i) {
      const PerSlot<double> next = prediction.at(i);
      for (const Slot slot : kSlots) {
        if (!is_predicted(*window.specimen, slot)) continue;
        const double weight = weights_[errors.size()];
        errors.push_back(weight == 0 ? 0 : (window.specimen->after[slot][i] - next[slot]) * weight);
      }
    }
  }
  return errors;
}

double Residuals::squared(const Change& change) const {
  double sum = 0;
  for (const double error : of(change)) sum += error * error;
  if (std::isnan(sum)) return kInfinity;
  return sum;
}

}  // namespace optbench::verify
