#include "lib/verify/matrix/matrix_causes.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>

#include "lib/verify/matrix/departures.h"
#include "lib/verify/matrix/matrix_input.h"
#include "lib/verify/matrix/matrix_test.h"

namespace optbench::verify {
namespace {

// Each other input costs a decomposition, so of a tensor that is not small only those that look
// best are tried.
constexpr size_t kSmallTensor = size_t{1} << 15;
constexpr size_t kInputsTried = 4;
constexpr size_t kMostCausesNamed = 3;
// The declared iteration's errors stand in for another's, to pick those that get a test of their
// own. Other coefficients may have errors several times as large.
constexpr double kLooseBand = 2;

struct Suspect {
  const Departure* departure;
  MuonFormula formula;
  double misfit = 0;
};

// Empty if the departure does not apply to the step.
std::optional<MuonFormula> changed(const Departure& departure, const MatrixStep& step) {
  MuonFormula formula(step.update);
  return departure.change(step, formula) ? std::optional(formula) : std::nullopt;
}

double misfit_of(const Suspect& suspect, const MatrixStep& step) {
  MuonFormula formula = suspect.formula;
  // A test takes its units from its formula, so it cannot be made for one with no update.
  MuonFormula moving = formula;
  moving.gain = formula.gain > 0 ? formula.gain : 1;
  const MatrixTest test(step, moving);
  const double misfit = test.fit(formula).worst();
  if (!suspect.departure->has_own_scale) return misfit;
  formula.gain = test.fitted_gain(formula);
  if (misfit <= 1 || !(formula.gain > 0)) return misfit;
  return MatrixTest(step, formula).fit(formula).worst();
}

std::vector<Suspect> suspects_of(const std::vector<Departure>& departures, const MatrixStep& step,
                                 const MatrixTest& test) {
  const MuonFormula declared(step.update);
  std::vector<Suspect> suspects;
  std::vector<Suspect> other_inputs;
  for (const Departure& departure : departures) {
    std::optional<MuonFormula> formula = changed(departure, step);
    if (!formula) continue;
    if (formula->input != declared.input) {
      other_inputs.push_back({&departure, *formula, asymmetry(step, formula->input)});
    } else if (departure.has_own_scale || test.fit(*formula).band <= kLooseBand) {
      suspects.push_back({&departure, *formula});
    }
  }
  std::ranges::stable_sort(other_inputs, {}, &Suspect::misfit);
  const size_t count = step.grad.size() <= kSmallTensor
                           ? other_inputs.size()
                           : std::min(kInputsTried, other_inputs.size());
  suspects.insert(suspects.end(), other_inputs.begin(),
                  other_inputs.begin() + static_cast<ptrdiff_t>(count));
  for (Suspect& suspect : suspects) suspect.misfit = misfit_of(suspect, step);
  std::erase_if(suspects, [](const Suspect& suspect) { return !(suspect.misfit <= 1); });
  return suspects;
}

// A matrix of low rank may fit several departures, which further failures may tell apart.
void narrow_down(std::vector<Suspect>& suspects, const MatrixStep& step) {
  std::vector<Suspect> kept;
  for (const Suspect& suspect : suspects) {
    const std::optional<MuonFormula> formula = changed(*suspect.departure, step);
    if (!formula) continue;
    const double misfit = misfit_of({suspect.departure, *formula}, step);
    if (misfit <= 1)
      kept.push_back({suspect.departure, suspect.formula, std::max(misfit, suspect.misfit)});
  }
  if (!kept.empty()) suspects = std::move(kept);
}

// Empty unless another size alone explains the step.
std::string other_size(const MatrixStep& step, const MatrixTest& test) {
  MuonFormula formula(step.update);
  formula.gain = test.fitted_gain(formula);
  if (!(formula.gain > 0) || !MatrixTest(step, formula).fit(formula).passes()) return "";
  return fmt::format(
      "the update is {:.3g} times the declared one, so its lr or its scale is another",
      formula.gain);
}

std::string other_decay(const MatrixStep& step, const MatrixTest& test) {
  const Hyperparameters& declared = step.update.values;
  MuonFormula formula(step.update);
  formula.values.weight_decay = test.fitted_decay(formula);
  if (std::isfinite(formula.values.weight_decay) && test.fit(formula).passes())
    return fmt::format("weight decay is about {:.2g}, not {:g}", formula.values.weight_decay,
                       declared.weight_decay);
  return std::string(kNoKnownCause);
}

}  // namespace

std::string matrix_cause(std::span<const MatrixStep* const> failures) {
  const MatrixStep& first = *failures.front();
  if (!std::ranges::all_of(first.new_weights, [](float value) { return std::isfinite(value); }))
    return "the step makes weights that are not finite, from a finite momentum";
  const std::vector<Departure> departures = departures_from(first.update.values);
  const MatrixTest test(first, MuonFormula(first.update));
  std::vector<Suspect> suspects = suspects_of(departures, first, test);
  for (const MatrixStep* step : failures.subspan(1)) {
    if (suspects.size() > 1) narrow_down(suspects, *step);
  }
  std::vector<std::string> words;
  const auto changes_size = [](const Suspect& suspect) {
    return suspect.departure->aspect == kScaleAspect || suspect.departure->aspect == kSizeAspect;
  };
  // Another lr is the likeliest of all, unless a known scale rule gives that very factor.
  if (std::ranges::none_of(suspects, changes_size)) add_once(other_size(first, test), words);
  if (suspects.empty() && words.empty()) return other_decay(first, test);
  // The closest fit need not be the likeliest: a departure with wide bands fits almost anything.
  std::stable_partition(suspects.begin(), suspects.end(),
                        [](const Suspect& suspect) { return !suspect.departure->aspect.empty(); });
  for (const Suspect& suspect : suspects) {
    // Of several coefficient types or scale rules, only the closest is named.
    const auto is_closer = [&](const Suspect& other) {
      return other.departure->aspect == suspect.departure->aspect &&
             other.formula.input == suspect.formula.input &&
             std::pair(other.misfit, &other) < std::pair(suspect.misfit, &suspect);
    };
    if (words.size() < kMostCausesNamed && std::ranges::none_of(suspects, is_closer))
      words.push_back(suspect.departure->words);
  }
  return fmt::format("{}", fmt::join(words, "; or else "));
}

}  // namespace optbench::verify
