#include "lib/report/terminal/text_layout.h"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <utf8proc.h>

#include <algorithm>
#include <cstdint>

#include "lib/core/text.h"

namespace optbench::report {
namespace {

struct Extent {
  size_t bytes = 0;
  size_t columns = 0;
};

// The longest start of `text`, which is valid UTF-8, that a terminal shows in `most` columns.
Extent start_within(std::string_view text, size_t most) {
  Extent extent;
  while (extent.bytes < text.size()) {
    utf8proc_int32_t point = 0;
    const std::string_view rest = text.substr(extent.bytes);
    const auto bytes = static_cast<size_t>(utf8proc_iterate(
        reinterpret_cast<const utf8proc_uint8_t*>(rest.data()), std::ssize(rest), &point));
    const auto columns = static_cast<size_t>(utf8proc_charwidth(point));
    if (extent.columns + columns > most) break;
    extent = {extent.bytes + bytes, extent.columns + columns};
  }
  return extent;
}

size_t display_width(std::string_view text) { return start_within(text, SIZE_MAX).columns; }

}  // namespace

std::string cell(std::string_view text, size_t width) {
  std::string shown = printable(text);
  if (const size_t whole = display_width(shown); whole > width) {
    const size_t excess = whole + 2 - width;
    // A character of two columns that straddles the cut goes too.
    const size_t dropped = start_within(shown, excess).columns < excess ? excess + 1 : excess;
    shown.replace(0, start_within(shown, dropped).bytes, "..");
  }
  return shown + std::string(width - std::min(width, display_width(shown)), ' ');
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
    if (used > 0 && used + 1 + display_width(word) > room) break_line();
    // A word that is longer than a line, as an id may be, is broken after a comma if it has one.
    for (size_t end = start_within(word, room).bytes; end < word.size();
         end = start_within(word, room).bytes) {
      if (const size_t comma = word.rfind(',', end - 1); comma != std::string_view::npos)
        end = comma + 1;
      result += word.substr(0, end);
      word.remove_prefix(end);
      break_line();
    }
    if (used > 0) result += ' ';
    result += word;
    used += (used > 0 ? 1 : 0) + display_width(word);
  }
  return result + "\n";
}

std::string definition(std::string_view term, std::string_view text, size_t column) {
  const std::string lead = fmt::format("  {}", term);
  if (lead.size() + 2 <= column) return paragraph(cell(lead, column), text);
  return lead + "\n" + paragraph(std::string(column, ' '), text);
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
