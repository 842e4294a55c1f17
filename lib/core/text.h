// Reading words from users, and quoting them back.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace optbench {

std::string lowercase(std::string_view text);

std::string_view trimmed(std::string_view text);

// The parts between separators, without the spaces around them.
std::vector<std::string> split(std::string_view text, char separator);

// The whole text must be the number.
std::optional<uint64_t> parse_unsigned(std::string_view text);
std::optional<double> parse_real(std::string_view text);

// These also take the spellings that people use: +1 and 1_000; for a count, 1e3 and 1000.0; and for
// a boolean, true, Yes, ON or 1 and their opposites.
std::optional<double> parse_number(std::string_view text);
std::optional<uint64_t> parse_count(std::string_view text);
std::optional<bool> parse_boolean(std::string_view text);

// The shortest text that reads back as the same double.
std::string number_text(double value);

// Writes control characters and invalid UTF-8 as \xNN, so that a name cannot drive a terminal.
std::string printable(std::string_view text);

// The printable text in single quotes, cut short if it would flood a message.
std::string quote(std::string_view text);

// The choice that is fewest edits from `given`, if it is near enough to suggest.
std::optional<std::string> nearest(std::string_view given, const std::vector<std::string>& choices);

// "did you mean 'a'? The choices are a, b", with the question only if a choice is near.
std::string suggest(std::string_view given, const std::vector<std::string>& choices);

// As "1,234,567", and as "1.5 GiB".
std::string with_commas(int64_t number);
std::string with_byte_unit(double bytes);

// As "1 case" and "2 cases".
std::string counted(int64_t count, std::string_view noun);

}  // namespace optbench
