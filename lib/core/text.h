// Reading words from users, and quoting them back.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace optbench {

std::string lowercase(std::string_view text);

// The parts between separators, without the spaces around them.
std::vector<std::string> split(std::string_view text, char separator);

// The whole text must be the number.
std::optional<uint64_t> parse_unsigned(std::string_view text);
std::optional<double> parse_real(std::string_view text);

// Control characters and invalid UTF-8 as \xNN, so that a name cannot drive a terminal.
std::string printable(std::string_view text);

// In single quotes, and cut short if it would flood a message.
std::string quote(std::string_view text);

// "did you mean 'a'? The choices are a, b", with the question only if one is near.
std::string suggest(std::string_view given, const std::vector<std::string>& choices);

// As "1,234,567", and as "1.5 GiB".
std::string with_commas(int64_t number);
std::string with_byte_unit(double bytes);

// As "1 case" and "2 cases".
std::string counted(int64_t count, std::string_view noun);

}  // namespace optbench
