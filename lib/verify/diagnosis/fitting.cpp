#include "lib/verify/diagnosis/fitting.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <cmath>

#include "lib/core/text.h"
#include "lib/verify/bounds/step_bound.h"

namespace optbench::verify {
namespace {

// Beyond this, no usual beta leaves a correction to tell one count from the next.
constexpr int64_t kLastCountTried = 20'000;

struct Knob {
  std::optional<FieldSpec> field;  // empty for the gradient's scale
  bool is_factor = false;          // on the declared value, which may differ between specimens
  bool is_beta = false;
  // Beyond this, a value fits only by switching a term off, and names no setting that anyone has.
  double most = 1;
};

// Knobs, and a value for each.
struct Setting {
  std::vector<Knob> knobs;
  std::vector<double> values;
  bool keeps_correction = false;  // the declared betas stay in the bias corrections

  void operator()(Guess& guess) const {
    if (keeps_correction) guess.fix_correction();
    for (size_t index = 0; index < knobs.size(); ++index) {
      const std::optional<FieldSpec>& field = knobs[index].field;
      if (field) {
        field->set(guess.values(),
                   values[index] * (knobs[index].is_factor ? field->of(guess.values()) : 1));
      } else {
        guess.scale *= values[index];
      }
    }
  }

  bool is_possible() const {
    for (size_t index = 0; index < knobs.size(); ++index) {
      const bool is_signed = !knobs[index].field;
      if (!(is_signed || values[index] >= 0) ||
          !(std::fabs(values[index]) < (knobs[index].is_beta ? 1 : 1e30)))
        return false;
    }
    return true;
  }

  bool is_plausible() const {
    for (size_t index = 0; index < knobs.size(); ++index) {
      const double size = std::fabs(values[index]);
      const double most = knobs[index].most;
      if (size > most || (knobs[index].is_factor && size != 0 && size < 1 / most)) return false;
    }
    return true;
  }
};

std::vector<Knob> knobs_for(const Specimen& specimen) {
  const std::vector<FieldSpec> settings = numeric_settings(specimen.update.values.algorithm);
  std::vector<Knob> knobs{{settings[0], true, false, 1e6},
                          {std::nullopt, true, false, 0x1p33},
                          {settings[1], false, false, 100}};
  for (const FieldSpec& field : std::span(settings).subspan(2)) {
    const bool is_beta = field.range == FieldSpec::Range::fraction;
    knobs.push_back(
        {field, false, is_beta, is_beta ? 1 - 1e-7 : std::max(1.0, 100 * field.fallback)});
  }
  return knobs;
}

double declared_value(const Knob& knob, const Specimen& specimen) {
  return knob.is_factor || !knob.field ? 1 : knob.field->of(specimen.update.values);
}

// Gauss-Jordan on rows that end in their right-hand side. The matrix is positive definite.
std::vector<double> solved(std::vector<std::vector<double>> rows) {
  for (size_t pivot = 0; pivot < rows.size(); ++pivot) {
    for (size_t row = 0; row < rows.size(); ++row) {
      const double factor = row == pivot ? 0 : rows[row][pivot] / rows[pivot][pivot];
      for (size_t column = 0; column <= rows.size(); ++column)
        rows[row][column] -= factor * rows[pivot][column];
    }
  }
  std::vector<double> solution;
  for (size_t row = 0; row < rows.size(); ++row)
    solution.push_back(rows[row].back() / rows[row][row]);
  return solution;
}

std::vector<std::vector<double>> normal_equations(const Residuals& residuals,
                                                  const Setting& setting) {
  const std::vector<double> errors = residuals.of(setting);
  std::vector<std::vector<double>> slopes;
  for (size_t index = 0; index < setting.knobs.size(); ++index) {
    const double value = setting.values[index];
    const double nudge =
        1e-5 * (setting.knobs[index].is_beta ? 1 - value : std::max(std::fabs(value), 1e-9));
    Setting nudged = setting;
    nudged.values[index] += nudge;
    std::vector<double>& slope = slopes.emplace_back(residuals.of(nudged));
    for (size_t i = 0; i < errors.size(); ++i) slope[i] = (errors[i] - slope[i]) / nudge;
  }
  const size_t count = slopes.size();
  slopes.push_back(errors);
  std::vector<std::vector<double>> rows(count, std::vector<double>(count + 1));
  for (size_t row = 0; row < count; ++row) {
    for (size_t column = 0; column <= count; ++column) {
      for (size_t i = 0; i < errors.size(); ++i)
        rows[row][column] += slopes[row][i] * slopes[column][i];
    }
  }
  return rows;
}

// Levenberg-Marquardt.
Setting refined(const Residuals& residuals, Setting best) {
  double least = residuals.squared(best);
  for (int round = 0; round < 60; ++round) {
    const std::vector<std::vector<double>> equations = normal_equations(residuals, best);
    const double before = least;
    for (int power = -12; power <= 6 && least == before; ++power) {
      std::vector<std::vector<double>> damped = equations;
      for (size_t row = 0; row < damped.size(); ++row)
        damped[row][row] = damped[row][row] * (1 + std::pow(10.0, power)) + 1e-100;
      Setting tried = best;
      const std::vector<double> move = solved(std::move(damped));
      for (size_t index = 0; index < move.size(); ++index) {
        double& value = tried.values[index];
        value =
            !tried.knobs[index].field ? value + move[index] : std::max(value + move[index], 0.0);
      }
      const double sum = tried.is_possible() ? residuals.squared(tried) : kInfinity;
      if (sum < least) std::tie(best, least) = std::pair(tried, sum);
    }
    if (!(least < before * (1 - 1e-6))) break;
  }
  return best;
}

std::string described(const Knob& knob, double value, const Specimen& specimen) {
  const double scale = specimen.update.gradient_scale;
  if (!knob.field)
    return fmt::format("the gradient is multiplied by {:.6g}, not {:.6g}", value * scale, scale);
  const double declared = knob.field->of(specimen.update.values);
  if (knob.is_factor)
    return fmt::format("{} is {:.6g}, {:.6g} times the declared {:.6g}", knob.field->name,
                       value * declared, value, declared);
  return fmt::format("{} is {:.8g}, not {:.8g}", knob.field->name, value, declared);
}

// Gives each knob its declared value, or else the shortest one, that still fits.
std::string in_words(Setting setting, const Specimens& specimens, double limit) {
  const auto fits = [&](const Setting& tried) {
    return tried.is_possible() && worst_ratio(specimens, tried, limit) <= limit;
  };
  if (!fits(setting)) return "";
  const Residuals residuals(specimens, kTileLength);
  for (size_t index = setting.knobs.size(); index-- > 0 && setting.knobs.size() > 1;) {
    Setting fewer = setting;
    fewer.knobs.erase(fewer.knobs.begin() + static_cast<ptrdiff_t>(index));
    fewer.values.erase(fewer.values.begin() + static_cast<ptrdiff_t>(index));
    if (fewer = refined(residuals, fewer); fits(fewer)) setting = fewer;
  }
  std::vector<std::string> parts;
  for (size_t index = 0; index < setting.knobs.size(); ++index) {
    for (int digits = 0; digits < 8; ++digits) {
      Setting shorter = setting;
      shorter.values[index] =
          digits == 0 ? 0
                      : parse_real(fmt::format("{:.{}g}", setting.values[index], digits)).value();
      if (!fits(shorter)) continue;
      setting = shorter;
      break;
    }
    parts.push_back(described(setting.knobs[index], setting.values[index], *specimens.front()));
  }
  if (!setting.is_plausible()) return "";
  return fmt::format("{}{}", fmt::join(parts, "; "),
                     setting.keeps_correction ? " (but not in the bias correction)" : "");
}

}  // namespace

std::string fit_step_count(const Specimens& specimens, double limit) {
  const Specimen& first = *specimens.front();
  const int64_t declared = first.update.t;
  if (!rule_of(first.update.values).uses_count) return "";
  const Residuals residuals({&first}, 16);
  std::pair<double, int64_t> best{kInfinity, declared};
  for (int64_t t = 1; t <= kLastCountTried; ++t)
    best = std::min(best, {residuals.squared([t](Guess& guess) { guess.update.t = t; }), t});
  const auto fits = [&](const Change& change) {
    return worst_ratio(specimens, change, limit) <= limit;
  };
  const bool spans_counts = specimens.back()->update.t != declared;
  // In a narrow format many counts may fit, so the likely ones go first.
  for (const int64_t t :
       {declared + 1, std::max<int64_t>(declared - 1, 1), int64_t{1}, best.second}) {
    const std::string words = fmt::format("update {} behaves as step {}", declared, t);
    if (fits([t](Guess& guess) { guess.update.t = t; }))
      return words + (spans_counts ? ": the count is stuck" : "");
    if (!fits([&](Guess& guess) {
          guess.update.t = std::max<int64_t>(guess.update.t + t - declared, 1);
        }))
      continue;
    if (t == 1 && declared > 2) return words + ": the count was reset";
    return fmt::format("{}: the count is {} {}", words, std::abs(t - declared),
                       t > declared ? "ahead" : "behind");
  }
  return "";
}

std::string fit_one_setting(const Specimens& specimens, double limit) {
  const Residuals residuals(specimens, kTileLength);
  for (const bool keeps_correction : {false, true}) {
    for (const Knob& knob : knobs_for(*specimens.front())) {
      if (keeps_correction && !knob.is_beta) continue;
      const Setting start{{knob}, {declared_value(knob, *specimens.front())}, keeps_correction};
      std::string words = in_words(refined(residuals, start), specimens, limit);
      if (!words.empty()) return words;
    }
  }
  return "";
}

std::string fit_several_settings(const Specimens& specimens, double limit) {
  const Residuals residuals(specimens, kTileLength);
  Setting start{knobs_for(*specimens.front()), {}};
  // With so few values for each knob, anything would fit.
  if (residuals.of([](Guess&) {}).size() < 4 * start.knobs.size()) return "";
  for (const Knob& knob : start.knobs)
    start.values.push_back(declared_value(knob, *specimens.front()));
  return in_words(refined(residuals, start), specimens, limit);
}

}  // namespace optbench::verify
