#include "lib/report/export/escapes.h"

#include <fmt/format.h>

#include "lib/core/text.h"

namespace optbench::report {
namespace {

std::string with_entities(std::string_view text, std::string_view letters) {
  std::string result;
  for (const char letter : printable(text))
    result += letters.find(letter) == std::string_view::npos
                  ? std::string(1, letter)
                  : fmt::format("&#{};", static_cast<int>(letter));
  return result;
}

void replace_all(std::string& text, std::string_view from, std::string_view to) {
  for (size_t at = text.find(from); at != std::string::npos; at = text.find(from, at + to.size()))
    text.replace(at, from.size(), to);
}

constexpr std::string_view kMarkdownLetters = "\\`*_[]<>|&~!$#@";

}  // namespace

std::string xml_characters(std::string_view text) {
  std::string result = printable(text);
  // U+FFFE and U+FFFF are valid UTF-8, but XML forbids them, and pugixml would write them as they
  // are.
  replace_all(result, "\xEF\xBF\xBE", "\\ufffe");
  replace_all(result, "\xEF\xBF\xBF", "\\uffff");
  return result;
}

std::string markdown_text(std::string_view text) {
  std::string result = with_entities(text, kMarkdownLetters);
  // A word joiner does not show, and breaks what would be linked.
  for (const char* start : {"&#64;", "&#35;", ":/", "www"})
    replace_all(result, start, start + std::string("&#8288;"));
  return result;
}

std::string markdown_code(std::string_view text) {
  return "<code>" + with_entities(text, std::string(kMarkdownLetters) + ":.") + "</code>";
}

std::string csv_text(std::string_view text) {
  std::string result = printable(text);
  const size_t first = result.find_first_not_of(' ');
  if (first != std::string::npos &&
      std::string_view("=+-@").find(result[first]) != std::string_view::npos && !parse_real(result))
    result.insert(0, "'");
  if (result.find_first_of(",\";") == std::string::npos) return result;
  replace_all(result, "\"", "\"\"");
  return '"' + result + '"';
}

}  // namespace optbench::report
