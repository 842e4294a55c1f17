#include "lib/report/terminal/failure_text.h"

#include <fmt/format.h>

#include <bit>
#include <cmath>

#include "lib/core/text.h"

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

std::string failure_details(const run::CaseResult& result, bool with_repro,
                            std::string (*lay_out)(std::string_view lead, std::string_view text)) {
  std::string text;
  for (const verify::CheckResult& check : result.findings.checks) {
    if (check.status != verify::Status::fail) continue;
    text += lay_out(fmt::format("  {}: ", check.name), check.reason);
    if (!check.cause.empty()) text += lay_out("    cause: ", check.cause);
    for (const std::string& other : check.other_faults) text += lay_out("    also: ", other);
    // A checkpoint has one step and no ranks, and its causes give the rest of the place.
    if (!check.failure || (result.tested && result.tested->backend == "checkpoint")) continue;
    const verify::Failure& failure = *check.failure;
    text +=
        lay_out(check.name == "drift" ? "    worst at " : "    first at ", location_of(failure));
    if (!failure.tensor.empty() && !failure.has_index()) continue;
    text += lay_out(
        "    ", fmt::format("expected {}, got {}{}", value_text(failure.expected),
                            value_text(failure.actual),
                            failure.bound ? fmt::format(", bound {:.3g}", *failure.bound) : ""));
  }
  if (text.empty() || result.status != verify::Status::fail || result.fault)
    text.insert(0, lay_out("  ", result.reason));
  return with_repro && !result.repro.empty()
             ? text + fmt::format("  repro: {}\n", printable(result.repro))
             : text;
}

std::string value_text(double value) {
  return fmt::format("{:.9g} ({})", value, hexadecimal(value));
}

}  // namespace optbench::report
