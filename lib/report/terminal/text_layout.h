// Plain text in columns and paragraphs. cell() and paragraph() apply `printable` to their text.
#pragma once

#include <cstddef>
#include <string>
#include <string_view>
#include <vector>

namespace optbench::report {

inline constexpr size_t kPageWidth = 100;

// The text, padded with spaces to `width` terminal columns, or cut at the front to fit.
std::string cell(std::string_view text, size_t width);

// The text, wrapped to kPageWidth, with `lead` before the first line and as many spaces before the
// others.
std::string paragraph(std::string_view lead, std::string_view text);
// `paragraph`, or what takes its place where lines are not to be wrapped.
using LayOut = std::string (*)(std::string_view lead, std::string_view text);

// A term, indented, with its text wrapped in a column that starts at `column`. A term that is too
// long for that has a line of its own.
std::string definition(std::string_view term, std::string_view text, size_t column);

// As "#1-3, 7".
std::string row_numbers(const std::vector<size_t>& rows);

}  // namespace optbench::report
