#include "lib/report/terminal/failure_text.h"

#include <fmt/format.h>

#include <bit>
#include <cmath>

#include "lib/core/text.h"
#include "lib/verify/next_step.h"

namespace optbench::report {

std::string hexadecimal(double value) {
  const auto narrow = static_cast<float>(value);
  if (narrow == value || std::isnan(value))
    return fmt::format("{:#010x}", std::bit_cast<uint32_t>(narrow));
  return fmt::format("{:a}", value);
}

std::string location_of(const verify::Failure& failure) {
  const std::string place = (failure.tensor.empty() ? "" : " of " + failure.tensor) +
                            (failure.has_index() ? fmt::format("[{}]", failure.index) : "");
  const std::string against =
      failure.against ? fmt::format(" against rank {}", *failure.against) : "";
  return fmt::format("step {}, rank {}{}, {}{}", failure.step, failure.rank, against, failure.state,
                     place);
}

std::string failure_details(const run::CaseResult& result, LayOut lay_out) {
  std::string text;
  for (const verify::CheckResult& check : result.findings.checks) {
    if (check.status != verify::Status::fail) continue;
    // Without the word "check", "step: 12 values" would read as the number of a step.
    text += lay_out(fmt::format("  {} check: ", check.name), check.reason);
    if (!check.cause.empty())
      text += lay_out("    cause: ", verify::without_declaration(check.cause));
    for (const std::string& other : check.other_faults)
      text += lay_out("    also: ", verify::without_declaration(other));
    // A checkpoint has one step and no ranks, and its causes give the rest of the place.
    if (!check.failure || (result.tested && result.tested->backend == "checkpoint")) continue;
    const verify::Failure& failure = *check.failure;
    text +=
        lay_out(check.name == "drift" ? "    worst at " : "    first at ", location_of(failure));
    if (!failure.tensor.empty() && !failure.has_index()) continue;
    // The bits matter for an element, and not for a count or a factor.
    const auto shown = [&](double value) {
      return failure.has_index() ? value_text(value) : fmt::format("{:.9g}", value);
    };
    text += lay_out(
        "    ", fmt::format("expected {}, got {}{}", shown(failure.expected), shown(failure.actual),
                            failure.bound ? fmt::format(", bound {:.3g}", *failure.bound) : ""));
  }
  if (text.empty() || result.status != verify::Status::fail || result.fault)
    text.insert(0, lay_out("  ", result.reason));
  return text;
}

std::string repro_text(const run::CaseResult& result) {
  return result.repro.empty() ? "" : fmt::format("  repro: {}\n", printable(result.repro));
}

std::string value_text(double value) {
  return fmt::format("{:.9g} ({})", value, hexadecimal(value));
}

}  // namespace optbench::report
