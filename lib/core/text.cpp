#include "lib/core/text.h"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <rapidjson/encodings.h>
#include <rapidjson/memorystream.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>
#include <numeric>
#include <tuple>

namespace optbench {
namespace {

constexpr size_t kLongestQuote = 200;

template <class Number>
std::optional<Number> parse_whole(std::string_view text) {
  Number value{};
  const char* end = text.data() + text.size();
  const auto [stop, error] = std::from_chars(text.data(), end, value);
  if (error != std::errc() || stop != end) return std::nullopt;
  return value;
}

// The length in bytes of the first character of `text`; or 0 if that is invalid UTF-8, a control
// character, or one of Unicode's bidirectional controls, which reorder the text around them.
size_t visible_character(std::string_view text) {
  rapidjson::MemoryStream input(text.data(), text.size());
  unsigned point = 0;
  if (!rapidjson::UTF8<>::Decode(input, &point)) return 0;
  const bool is_control = point < 0x20 || (point >= 0x7F && point < 0xA0);
  const bool reorders =
      (point >= 0x202A && point <= 0x202E) || (point >= 0x2066 && point <= 0x2069);
  return is_control || reorders ? 0 : input.Tell();
}

// Swapping two neighbours counts as one edit.
size_t edit_distance(std::string_view a, std::string_view b) {
  std::vector<size_t> row(b.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  std::vector<size_t> above = row;
  std::vector<size_t> two_above = row;
  for (size_t i = 0; i < a.size(); ++i) {
    two_above.swap(above);
    above.swap(row);
    row[0] = i + 1;
    for (size_t j = 0; j < b.size(); ++j) {
      row[j + 1] = std::min({above[j] + (a[i] == b[j] ? 0 : 1), above[j + 1] + 1, row[j] + 1});
      if (i > 0 && j > 0 && a[i] == b[j - 1] && a[i - 1] == b[j])
        row[j + 1] = std::min(row[j + 1], two_above[j - 1] + 1);
    }
  }
  return row.back();
}

}  // namespace

std::string lowercase(std::string_view text) {
  std::string result(text);
  for (char& letter : result) {
    if (letter >= 'A' && letter <= 'Z') letter = static_cast<char>(letter - 'A' + 'a');
  }
  return result;
}

std::string_view trimmed(std::string_view text) {
  constexpr std::string_view kBlanks = " \t\n\r";
  text.remove_prefix(std::min(text.find_first_not_of(kBlanks), text.size()));
  return text.substr(0, text.find_last_not_of(kBlanks) + 1);
}

std::vector<std::string> split(std::string_view text, char separator) {
  std::vector<std::string> parts;
  for (size_t begin = 0; begin <= text.size();) {
    const size_t end = std::min(text.find(separator, begin), text.size());
    std::string_view part = text.substr(begin, end - begin);
    while (part.starts_with(' ')) part.remove_prefix(1);
    while (part.ends_with(' ')) part.remove_suffix(1);
    parts.emplace_back(part);
    begin = end + 1;
  }
  return parts;
}

std::optional<uint64_t> parse_unsigned(std::string_view text) {
  return parse_whole<uint64_t>(text);
}

std::optional<double> parse_real(std::string_view text) { return parse_whole<double>(text); }

std::optional<double> parse_number(std::string_view text) {
  std::string digits(trimmed(text));
  if (digits.starts_with('+')) digits.erase(0, 1);
  if (!digits.starts_with('_') && !digits.ends_with('_')) std::erase(digits, '_');
  return parse_real(digits);
}

std::optional<uint64_t> parse_count(std::string_view text) {
  if (const std::optional<uint64_t> count = parse_unsigned(text)) return count;
  const double value = parse_number(text).value_or(-1);
  if (value >= 0 && value < 0x1p53 && value == std::floor(value))
    return static_cast<uint64_t>(value);
  return std::nullopt;
}

std::optional<bool> parse_boolean(std::string_view text) {
  const std::string word = lowercase(trimmed(text));
  if (word == "true" || word == "yes" || word == "on" || word == "1") return true;
  if (word == "false" || word == "no" || word == "off" || word == "0") return false;
  return std::nullopt;
}

std::string number_text(double value) { return fmt::format("{}", value); }

std::string printable(std::string_view text) {
  std::string result;
  while (!text.empty()) {
    const size_t length = visible_character(text);
    if (length == 0) result += fmt::format("\\x{:02x}", static_cast<unsigned char>(text[0]));
    result += text.substr(0, length);
    text.remove_prefix(std::max<size_t>(length, 1));
  }
  return result;
}

std::string quote(std::string_view text) {
  return fmt::format("'{}{}'", printable(text.substr(0, kLongestQuote)),
                     text.size() > kLongestQuote ? "..." : "");
}

std::optional<std::string> nearest(std::string_view given,
                                   const std::vector<std::string>& choices) {
  const std::string word = lowercase(given.substr(0, kLongestQuote));
  size_t best = std::max<size_t>(1, word.size() / 3) + 1;
  std::optional<std::string> found;
  for (const std::string& choice : choices) {
    const size_t distance = edit_distance(word, lowercase(choice));
    if (distance < best) std::tie(best, found) = std::tie(distance, choice);
  }
  return found;
}

std::string suggest(std::string_view given, const std::vector<std::string>& choices) {
  const std::optional<std::string> near = nearest(given, choices);
  return fmt::format("{} choices are {}",
                     near ? fmt::format("did you mean '{}'? The", *near) : "the",
                     fmt::join(choices, ", "));
}

std::string with_commas(int64_t number) {
  std::string text = std::to_string(number);
  const size_t first_digit = number < 0 ? 1 : 0;
  for (size_t end = text.size(); end > first_digit + 3; end -= 3) text.insert(end - 3, ",");
  return text;
}

std::string with_byte_unit(double bytes) {
  constexpr std::array kUnits{"B", "KiB", "MiB", "GiB", "TiB", "PiB"};
  size_t unit = 0;
  for (; bytes >= 1024 && unit + 1 < kUnits.size(); ++unit) bytes /= 1024;
  return fmt::format("{:.{}f} {}", bytes, unit == 0 ? 0 : 1, kUnits.at(unit));
}

std::string counted(int64_t count, std::string_view noun) {
  return fmt::format("{} {}{}", with_commas(count), noun, count == 1 ? "" : "s");
}

}  // namespace optbench
