#include "lib/report/terminal/text_layout.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>

#include "lib/core/text.h"

namespace optbench::report {
namespace {

bool starts_character(char byte) { return (static_cast<unsigned char>(byte) & 0xC0) != 0x80; }

size_t length_of(std::string_view text) {
  return static_cast<size_t>(std::count_if(text.begin(), text.end(), &starts_character));
}

}  // namespace

std::string cell(std::string_view text, size_t width) {
  const std::string safe = printable(text);
  if (length_of(safe) <= width) return safe + std::string(width - length_of(safe), ' ');
  size_t begin = safe.size();
  for (size_t kept = 0; kept + 2 < width;) kept += starts_character(safe[--begin]) ? 1 : 0;
  return ".." + safe.substr(begin);
}

std::string paragraph(std::string_view lead, std::string_view text) {
  std::string result(lead);
  const size_t room = kPageWidth - std::min(lead.size(), kPageWidth - 20);
  size_t used = 0;
  const auto break_line = [&] {
    result += "\n" + std::string(lead.size(), ' ');
    used = 0;
  };
  for (const std::string& whole : split(printable(text), ' ')) {
    std::string_view word = whole;
    if (used > 0 && used + 1 + length_of(word) > room) break_line();
    // A word that is longer than a line, as an id may be, is broken after a comma if it has one.
    while (length_of(word) > room) {
      size_t end = room;
      while (!starts_character(word[end])) --end;
      if (const size_t comma = word.rfind(',', end - 1); comma != std::string_view::npos)
        end = comma + 1;
      result += word.substr(0, end);
      word.remove_prefix(end);
      break_line();
    }
    if (used > 0) result += ' ';
    result += word;
    used += (used > 0 ? 1 : 0) + length_of(word);
  }
  return result + "\n";
}

std::string row_numbers(const std::vector<size_t>& rows) {
  std::vector<std::string> runs;
  for (size_t first = 0, last = 0; first < rows.size(); first = ++last) {
    while (last + 1 < rows.size() && rows[last + 1] == rows[last] + 1) ++last;
    runs.push_back(last == first ? std::to_string(rows[first])
                                 : fmt::format("{}-{}", rows[first], rows[last]));
  }
  return fmt::format("#{}", fmt::join(runs, ", "));
}

}  // namespace optbench::report
