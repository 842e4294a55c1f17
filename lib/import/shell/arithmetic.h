// Bash's whole-number expressions, without assignments.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <string_view>

namespace optbench::importer::shell {

using NumberOf = std::function<std::optional<int64_t>(const std::string& name)>;

// Returns none if a variable has no number, on overflow, or for syntax that is not supported.
std::optional<int64_t> evaluate(std::string_view expression, const NumberOf& number_of);

}  // namespace optbench::importer::shell
