#include "lib/import/schedule_fit.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <numbers>

#include "lib/core/text.h"

namespace optbench::importer {
namespace {

// As a share of the peak. A job may keep its lr in fp32.
constexpr double kRateTolerance = 2e-7;
constexpr double kLongestDecay = 1e12;

// The share of the way from the floor to the peak that is left, at a share of the decay.
double height_at(bool is_cosine, double progress) {
  progress = std::min(progress, 1.0);
  return is_cosine ? (1 + std::cos(std::numbers::pi * progress)) / 2 : 1 - progress;
}

// `decay` starts at the peak. Gives the floor, if a decay of this length fits every rate.
std::optional<double> fitting_floor(std::span<const double> decay, bool is_cosine, double length) {
  if (!(length >= 1 && length <= kLongestDecay)) return std::nullopt;
  const double peak = decay.front();
  const double last = height_at(is_cosine, static_cast<double>(decay.size() - 1) / length);
  const double solved = (decay.back() - last * peak) / (1 - last);
  for (const double floor : {0.0, solved}) {
    bool fits = floor >= 0;
    for (size_t step = 0; fits && step < decay.size(); ++step) {
      const double height = height_at(is_cosine, static_cast<double>(step) / length);
      fits = std::abs(floor + height * (peak - floor) - decay[step]) <= kRateTolerance * peak;
    }
    if (fits) return floor;
  }
  return std::nullopt;
}

}  // namespace

std::optional<suite::AxisValues> fitted_schedule(std::span<const double> rates) {
  if (rates.empty()) return std::nullopt;
  const auto warmup = static_cast<size_t>(std::ranges::max_element(rates) - rates.begin());
  const double peak = rates[warmup];
  suite::AxisValues values{{"lr", number_text(peak)}, {"lr_decay_style", "constant"}};
  for (size_t step = 0; step < warmup; ++step) {
    const double share = static_cast<double>(step) / static_cast<double>(warmup);
    if (std::abs(std::lerp(rates[0], peak, share) - rates[step]) > kRateTolerance * peak)
      return std::nullopt;
  }
  if (warmup > 0)
    values.insert(
        {{"lr_warmup_iters", std::to_string(warmup)}, {"lr_warmup_init", number_text(rates[0])}});
  const std::span<const double> decay = rates.subspan(warmup);
  const auto lowest = std::ranges::min_element(decay);
  if (*lowest == peak) return values;
  // Any curve passes through two rates.
  if (decay.size() < 3) return std::nullopt;
  const auto seen = static_cast<double>(lowest - decay.begin());
  const double left = *lowest / peak;
  for (const bool is_cosine : {false, true}) {
    const double progress = is_cosine ? std::acos(2 * left - 1) / std::numbers::pi : 1 - left;
    // The decay goes on to 0; or it ends with the job, or at the lowest rate that was seen.
    for (const double length : {std::round(seen / progress), seen + 1, seen}) {
      const std::optional<double> floor = fitting_floor(decay, is_cosine, length);
      if (!floor) continue;
      values["lr_decay_style"] = is_cosine ? "cosine" : "linear";
      values["lr_decay_iters"] = std::to_string(warmup + static_cast<size_t>(length));
      values["min_lr"] = fmt::format("{:.7g}", *floor);
      return values;
    }
  }
  return std::nullopt;
}

}  // namespace optbench::importer
