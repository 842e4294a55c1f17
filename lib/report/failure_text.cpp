#include "lib/report/failure_text.h"

#include <fmt/format.h>

#include <bit>
#include <cmath>

namespace optbench::report {

std::string hexadecimal(double value) {
  const auto narrow = static_cast<float>(value);
  if (narrow == value || std::isnan(value))
    return fmt::format("{:#010x}", std::bit_cast<uint32_t>(narrow));
  return fmt::format("{:a}", value);
}

std::string location_of(const verify::Failure& failure) {
  const std::string place =
      failure.tensor.empty() ? "" : fmt::format(" of {}[{}]", failure.tensor, failure.index);
  const std::string against =
      failure.against ? fmt::format(" against rank {}", *failure.against) : "";
  return fmt::format("step {}, rank {}{}, {}{}", failure.step, failure.rank, against, failure.state,
                     place);
}

std::string value_text(double value) {
  return fmt::format("{:.9g} ({})", value, hexadecimal(value));
}

}  // namespace optbench::report
