#include "lib/verify/diagnosis/fitting.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <Eigen/Cholesky>
#include <cmath>

#include "lib/core/text.h"
#include "lib/verify/bounds/step_bound.h"

namespace optbench::verify {
namespace {

// Beyond this, no usual beta leaves a correction to tell one count from the next.
constexpr int64_t kLastCountTried = 20'000;

// A setting that the fit may vary, and the value that it has reached.
struct Knob {
  std::optional<FieldSpec> field;  // empty for the gradient's scale
  bool is_factor = false;          // on the declared value, which may differ between specimens
  bool is_beta = false;
  // Beyond this, a value fits only by switching a term off, and names no setting that anyone has.
  double most = 1;
  double value = 1;

  // Only the gradient's scale may be negative.
  bool is_possible() const {
    return (!field || value >= 0) && std::fabs(value) < (is_beta ? 1 : 1e30);
  }

  bool is_implausible() const {
    const double size = std::fabs(value);
    return size > most || (is_factor && size != 0 && size < 1 / most);
  }
};

// The change to a guess that gives some knobs their values.
struct Setting {
  std::vector<Knob> knobs;
  bool keeps_correction = false;  // the declared betas stay in the bias corrections

  void operator()(Guess& guess) const {
    if (keeps_correction) guess.fix_correction();
    for (const Knob& knob : knobs) {
      if (const std::optional<FieldSpec>& field = knob.field) {
        field->set(guess.values(), knob.value * (knob.is_factor ? field->of(guess.values()) : 1));
      } else {
        guess.scale *= knob.value;
      }
    }
  }

  bool is_possible() const { return std::ranges::all_of(knobs, &Knob::is_possible); }
};

// Each knob starts at the value that the specimen declares.
std::vector<Knob> knobs_for(const Specimen& specimen) {
  const Hyperparameters& declared = specimen.update.values;
  const std::vector<FieldSpec> settings = numeric_settings(declared.algorithm);
  std::vector<Knob> knobs{{settings[0], true, false, 1e6},
                          {std::nullopt, true, false, 0x1p33},
                          {settings[1], false, false, 100, declared.weight_decay}};
  for (const FieldSpec& field : std::span(settings).subspan(2)) {
    const bool is_beta = field.range == FieldSpec::Range::fraction;
    const double most = is_beta ? 1 - 1e-7 : std::max(1.0, 100 * field.fallback);
    knobs.push_back({field, false, is_beta, most, field.of(declared)});
  }
  return knobs;
}

Eigen::VectorXd errors_of(const Residuals& residuals, const Setting& setting) {
  const std::vector<double> errors = residuals.of(setting);
  return Eigen::VectorXd::Map(errors.data(), std::ssize(errors));
}

// Levenberg-Marquardt, with the slopes of the errors taken by finite differences.
Setting refined(const Residuals& residuals, Setting best) {
  double least = residuals.squared(best);
  for (int round = 0; round < 60; ++round) {
    const Eigen::VectorXd errors = errors_of(residuals, best);
    Eigen::MatrixXd slopes(errors.size(), std::ssize(best.knobs));
    for (Eigen::Index column = 0; column < slopes.cols(); ++column) {
      Setting nudged = best;
      Knob& knob = nudged.knobs[static_cast<size_t>(column)];
      const double nudge =
          1e-5 * (knob.is_beta ? 1 - knob.value : std::max(std::fabs(knob.value), 1e-9));
      knob.value += nudge;
      slopes.col(column) = (errors - errors_of(residuals, nudged)) / nudge;
    }
    const Eigen::MatrixXd normal = slopes.transpose() * slopes;
    const double before = least;
    for (int power = -12; power <= 6 && least == before; ++power) {
      Eigen::MatrixXd damped = normal;
      damped.diagonal() *= 1 + std::pow(10.0, power);
      const Eigen::VectorXd move = damped.ldlt().solve(slopes.transpose() * errors);
      Setting tried = best;
      for (Eigen::Index index = 0; Knob & knob : tried.knobs) {
        knob.value += move[index++];
        if (knob.field) knob.value = std::max(knob.value, 0.0);
      }
      const double sum = tried.is_possible() ? residuals.squared(tried) : kInfinity;
      if (sum < least) std::tie(best, least) = std::pair(tried, sum);
    }
    if (!(least < before * (1 - 1e-6))) break;
  }
  return best;
}

std::string described(const Knob& knob, const Specimen& specimen) {
  const double value = knob.value;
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
    if (fewer = refined(residuals, fewer); fits(fewer)) setting = fewer;
  }
  std::vector<std::string> parts;
  for (size_t index = 0; index < setting.knobs.size(); ++index) {
    for (int digits = 0; digits < 8; ++digits) {
      Setting shorter = setting;
      double& value = shorter.knobs[index].value;
      value = digits == 0 ? 0 : parse_real(fmt::format("{:.{}g}", value, digits)).value();
      if (!fits(shorter)) continue;
      setting = shorter;
      break;
    }
    parts.push_back(described(setting.knobs[index], *specimens.front()));
  }
  if (std::ranges::any_of(setting.knobs, &Knob::is_implausible)) return "";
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
      const Setting start{{knob}, keeps_correction};
      std::string words = in_words(refined(residuals, start), specimens, limit);
      if (!words.empty()) return words;
    }
  }
  return "";
}

std::string fit_several_settings(const Specimens& specimens, double limit) {
  const Residuals residuals(specimens, kTileLength);
  const Setting start{knobs_for(*specimens.front())};
  // With so few values for each knob, anything would fit.
  if (residuals.of([](Guess&) {}).size() < 4 * start.knobs.size()) return "";
  return in_words(refined(residuals, start), specimens, limit);
}

}  // namespace optbench::verify
