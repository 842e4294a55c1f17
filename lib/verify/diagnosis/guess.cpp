#include "lib/verify/diagnosis/guess.h"

#include <cmath>
#include <utility>

#include "lib/reference/rounding.h"
#include "lib/verify/bounds/storage_bound.h"
#include "lib/verify/diagnosis/implementations.h"

namespace optbench::verify {
namespace {

// Beyond this length, a guess keeps the declared formula's means.
constexpr size_t kLongestRemeasured = 1 << 14;

GuessedElement guessed_element(const Guess& guess, const Specimen& specimen, size_t i) {
  const Storage& storage = specimen.tensor.storage;
  const float grad =
      reference::nearest(guess.grad_rounding.value_or(DType::fp32), specimen.grad[i]);
  GuessedElement element{guess, grad * (guess.update.values.maximize ? -guess.scale : guess.scale),
                         specimen.before[storage.weight()][i], specimen.before[Slot::param][i]};
  const std::vector<SlotSpec>& moments = storage.rule().slots;
  for (size_t k = 0; k < moments.size(); ++k) {
    if (!storage.has(moments[k].slot)) continue;
    element.old.at(k) = specimen.before[moments[k].slot][i];
    element.stored.at(k) = specimen.after[moments[k].slot][i];
  }
  element.index = i;
  return element;
}

// Another formula has other directions, and so other means of them.
void remeasure(Guess& guess, const Specimen& specimen) {
  if (!guess.update.means || !specimen.is_whole || specimen.grad.size() > kLongestRemeasured)
    return;
  const auto means = std::make_shared<reference::TensorMeans>(*guess.update.means);
  const auto count = static_cast<double>(specimen.grad.size());
  means->directions = means->products = 0;
  for (size_t i = 0; i < specimen.grad.size(); ++i) {
    GuessedElement element = guessed_element(guess, specimen, i);
    implementations_of(guess.storage.algorithm).predict(element);
    means->directions += element.direction * element.direction / count;
    means->products += element.direction * element.p / count;
  }
  guess.update.means = means;
}

// The values of element i after the guessed step.
PerSlot<double> predict(const Guess& guess, const Specimen& specimen, size_t i) {
  const Storage& storage = specimen.tensor.storage;
  const std::vector<SlotSpec>& moments = storage.rule().slots;
  GuessedElement element = guessed_element(guess, specimen, i);
  PerSlot<double> next;
  next[storage.weight()] = implementations_of(guess.update.values.algorithm).predict(element);
  for (size_t k = 0; k < moments.size(); ++k) next[moments[k].slot] = element.next.at(k);
  return next;
}

bool is_predicted(const Specimen& specimen, Slot slot) {
  const Storage& storage = specimen.tensor.storage;
  if (is_weight(slot) && storage.rule().reach == Reach::matrix) return false;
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
  const double u = unit_roundoff(guess.arithmetic.math);
  TileEstimates tile{};
  const auto bound = make_step_bound(update, guess.arithmetic.math, guess.arithmetic.scaling);
  bound->estimate(inputs, tile);
  // A weight that a rounding may send to one of several places tells nothing of the formula.
  for (const Estimates& window : bound->other_weights(tile)) {
    for (size_t i = 0; i < inputs.grad.size(); ++i) {
      if (!std::isnan(window.bound[i])) tile.weight.bound[i] = kNoBound;
    }
  }
  for (size_t i = 0; i < inputs.grad.size(); ++i) {
    const PerSlot<double> next = predict(guess, specimen, begin + i);
    for (const Slot slot : kSlots) {
      if (!is_predicted(specimen, slot)) continue;
      // The bound is the declared formula's, and a term that the guess adds has roundings too.
      Estimates& estimates = tile.of(guess.storage, slot);
      estimates.bound[i] +=
          4 * u * std::fabs(next[slot] - std::exchange(estimates.value[i], next[slot]));
    }
  }
  for (const Slot slot : kSlots) {
    if (!is_predicted(specimen, slot)) continue;
    Estimates& estimates = tile.of(guess.storage, slot);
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

std::vector<FieldSpec> numeric_settings(Algorithm algorithm) {
  std::vector<FieldSpec> settings(2);
  settings[0].name = "lr";
  settings[0].place = &Hyperparameters::lr;
  settings[1].name = "weight decay";
  settings[1].place = &Hyperparameters::weight_decay;
  for (const FieldSpec& field : rule_of(algorithm).fields) {
    if (field.is_continuous()) settings.push_back(field);
  }
  return settings;
}

double worst_ratio(const Specimens& specimens, const Change& change, double enough) {
  double worst = 0;
  for (const Specimen* specimen : specimens) {
    Guess guess(*specimen);
    change(guess);
    remeasure(guess, *specimen);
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

Residuals::Residuals(const Specimens& specimens, size_t elements_each)
    : is_thorough_(elements_each >= kTileLength) {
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
    if (is_thorough_) remeasure(guess, *window.specimen);
    for (size_t i = window.begin; i < window.end; ++i) {
      const PerSlot<double> next = predict(guess, *window.specimen, i);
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
