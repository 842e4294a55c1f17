#include "lib/bench/timing.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

namespace optbench::bench {
namespace {

// Past this Spread::relative, a case is called noisy.
constexpr double kNoisy = 0.05;
constexpr double kAboveRoofline = 1.15;

template <class Value>
std::optional<Spread> spread_if_any(const std::vector<Sample>& samples, Value value_of) {
  std::vector<double> values(samples.size());
  std::transform(samples.begin(), samples.end(), values.begin(), value_of);
  if (std::none_of(values.begin(), values.end(), [](double value) { return value > 0; }))
    return std::nullopt;
  return spread_of(std::move(values));
}

}  // namespace

Spread spread_of(std::vector<double> samples) {
  std::sort(samples.begin(), samples.end());
  const auto quantile = [&](double share) {
    const double place = share * static_cast<double>(samples.size() - 1);
    return std::lerp(samples.at(static_cast<size_t>(place)),
                     samples.at(static_cast<size_t>(std::ceil(place))), place - std::floor(place));
  };
  return {quantile(0.5), quantile(0.25), quantile(0.75)};
}

Spread Timing::seconds() const {
  return spread_if_any(samples, [](const Sample& sample) { return sample.step.seconds; })
      .value_or(Spread{});
}

std::optional<Spread> Timing::phase_seconds(size_t phase) const {
  return spread_if_any(samples, [&](const Sample& sample) { return sample.step.phases.at(phase); });
}

std::optional<Spread> Timing::roofline_fraction() const {
  return spread_if_any(
      samples, [](const Sample& sample) { return sample.roofline_seconds / sample.step.seconds; });
}

std::optional<Spread> Timing::speed_relative_to(const Timing& other) const {
  const double sizes = static_cast<double>(elements) / static_cast<double>(other.elements);
  const int64_t end =
      std::min(first_round + std::ssize(samples), other.first_round + std::ssize(other.samples));
  std::vector<double> ratios;
  for (int64_t round = std::max(first_round, other.first_round); round < end; ++round) {
    ratios.push_back(sizes *
                     other.samples[static_cast<size_t>(round - other.first_round)].step.seconds /
                     samples[static_cast<size_t>(round - first_round)].step.seconds);
  }
  return ratios.empty() ? std::nullopt : std::optional(spread_of(std::move(ratios)));
}

std::vector<std::string> Timing::warnings() const {
  std::vector<std::string> texts;
  if (seconds().relative() > kNoisy) {
    texts.push_back(fmt::format(
        "noisy: the quartiles of the step's time are over {:.0f}% from its median; the ratios, "
        "which are taken round by round, have spreads of their own",
        100 * kNoisy));
  }
  const auto throttled = std::count_if(samples.begin(), samples.end(),
                                       [](const Sample& sample) { return sample.throttled; });
  if (throttled > 0)
    texts.push_back(fmt::format("throttled in {} of {} samples", throttled, samples.size()));
  if (roofline_fraction().value_or(Spread{}).lower > kAboveRoofline) {
    texts.emplace_back(
        "it is well above its roofline: it moves less than its formats need, or the roofline is no "
        "limit here");
  }
  if (!roofline_fraction()) texts.emplace_back("no roofline: this build cannot use that device");
  if (memory.peak == 0)
    texts.emplace_back("peak memory not measured: this system does not show it");
  return texts;
}

}  // namespace optbench::bench
