#include "lib/report/terminal/timing_text.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>

#include "lib/core/text.h"
#include "lib/report/terminal/text_layout.h"

namespace optbench::report {
namespace {

using run::CaseResult;

std::string three_digits(double value) {
  return fmt::format("{:.{}f}", value, value < 9.995 ? 2 : (value < 99.95 ? 1 : 0));
}

std::string rate_text(double rate) {
  if (rate >= 0.9995e9) return three_digits(rate / 1e9) + "G";
  return rate >= 0.9995e6 ? three_digits(rate / 1e6) + "M" : three_digits(rate / 1e3) + "K";
}

std::string phases_text(const bench::Timing& timing) {
  std::vector<std::string> parts;
  for (size_t phase = 0; phase < subject::kPhases.size(); ++phase) {
    const std::optional<bench::Spread> seconds = timing.phase_seconds(phase);
    if (!seconds) continue;
    std::string name(subject::kPhases.at(phase));
    std::ranges::replace(name, '_', '-');
    const double sent = timing.sent_bytes.at(phase);
    parts.push_back(fmt::format(
        "{} {}{}", name, duration_text(seconds->median),
        sent > 0 ? fmt::format(" (bus {}B/s)", rate_text(sent / seconds->median)) : ""));
  }
  return fmt::format("{}", fmt::join(parts, ", "));
}

std::string bytes_text(const bench::Timing& timing) {
  const auto elements = static_cast<double>(timing.elements);
  return fmt::format("moves {:.3g} B/param at {}B/s, holds {:.3g} B/param",
                     timing.bytes_moved / elements,
                     rate_text(timing.bytes_moved / timing.seconds().median),
                     static_cast<double>(timing.memory.resting) / elements);
}

std::string relative_text(const bench::Timing& timing, const std::vector<CaseResult>& results) {
  std::vector<std::string> parts;
  for (const bench::RelativeSpeed& other : timing.relative) {
    const suite::CaseConfig& config = results.at(other.position).test->config;
    parts.push_back(fmt::format("{}x #{}{} ({} to {})", three_digits(other.ratio.median),
                                other.position + 1,
                                config.tests_library() ? "" : " " + config.subject,
                                three_digits(other.ratio.lower), three_digits(other.ratio.upper)));
  }
  return fmt::format("{}", fmt::join(parts, "; "));
}

}  // namespace

std::string duration_text(double seconds) {
  if (seconds >= 0.9995) return three_digits(seconds) + " s";
  return seconds >= 0.9995e-3 ? three_digits(seconds * 1e3) + " ms"
                              : three_digits(seconds * 1e6) + " us";
}

std::string timing_cell(const CaseResult& result, std::string_view column) {
  if (!result.timing) return "-";
  const bench::Timing& timing = *result.timing;
  const bench::Spread seconds = timing.seconds();
  if (column == "step") return duration_text(seconds.median);
  if (column == "spread") return fmt::format("{:.0f}%", std::min(99.0, 100 * seconds.relative()));
  if (column == "speed") return rate_text(static_cast<double>(timing.elements) / seconds.median);
  if (column == "peak")
    return timing.memory.peak == 0 ? "-" : with_byte_unit(static_cast<double>(timing.peak_bytes()));
  const std::optional<bench::Spread> fraction = timing.roofline_fraction();
  return fraction ? fmt::format("{:.2f}", fraction->median) : "-";
}

std::string timing_details(const std::vector<CaseResult>& results) {
  std::string costs;
  std::string speeds;
  for (size_t row = 1; row <= results.size(); ++row) {
    const std::optional<bench::Timing>& timing = results[row - 1].timing;
    if (!timing || results[row - 1].is_saved) continue;
    const std::string lead = fmt::format("  #{}: ", row);
    const std::string phases = phases_text(*timing);
    const std::string threads = results[row - 1].resolved.at("backend") == "cpu"
                                    ? counted(timing->threads, "thread") + "; "
                                    : "";
    costs += paragraph(lead, threads + phases + (phases.empty() ? "" : "; ") + bytes_text(*timing));
    if (!timing->relative.empty()) speeds += paragraph(lead, relative_text(*timing, results));
  }
  if (costs.empty()) return "";
  return "\nThreads of this process, each phase's time, and bytes for each parameter\n" + costs +
         (speeds.empty()
              ? ""
              : "\nSpeed per parameter, round by round: the median ratio, and its quartiles\n" +
                    speeds);
}

}  // namespace optbench::report
