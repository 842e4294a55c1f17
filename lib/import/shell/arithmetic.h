// Bash's whole-number expressions, without assignments.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <string_view>

namespace optbench::suite::shell {

using NumberOf = std::function<std::optional<int64_t>(const std::string& name)>;

// None for a name with no number, an overflow, or what it cannot read.
std::optional<int64_t> evaluate(std::string_view expression, const NumberOf& number_of);

}  // namespace optbench::suite::shell
