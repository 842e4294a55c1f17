#include "lib/report/terminal/legend.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cctype>

#include "lib/report/terminal/case_table.h"
#include "lib/report/terminal/text_layout.h"

namespace optbench::report {
namespace {

// A column's head, and what it means.
using LegendEntry = std::pair<std::string, std::string>;

// Empty for a cell that is only a figure.
std::string meaning_of_cell(const std::string& text, const CaseTable::CheckColumn& column) {
  if (text == "equal") return "equal: bit for bit.";
  if (text == "ok") return "ok: within its bound.";
  if (text == "-") return "-: not run.";
  if (text.ends_with('?')) return "?: no verdict.";
  if (!text.ends_with('!')) return "";
  const bool is_ratio =
      verify::check_named(column.name).column.shows == verify::CheckColumn::Shows::excess &&
      std::isdigit(static_cast<unsigned char>(text.front())) != 0;
  return is_ratio ? fmt::format("N! under {}: failed, by N times its bound.", column.head)
                  : "!: failed.";
}

// The entries that fit half a line stand in two columns, and the others follow.
std::string in_two_columns(std::vector<LegendEntry> entries) {
  constexpr size_t kHalf = kPageWidth / 2;
  size_t column = 0;
  for (const LegendEntry& entry : entries) column = std::max(column, entry.first.size() + 4);
  const auto is_narrow = [&](const LegendEntry& entry) {
    return column + entry.second.size() <= kHalf;
  };
  const auto narrow = static_cast<size_t>(
      std::stable_partition(entries.begin(), entries.end(), is_narrow) - entries.begin());
  const auto half_line = [&](size_t index) {
    return cell("  " + entries[index].first, column) + entries[index].second;
  };
  std::string text;
  const size_t rows = (narrow + 1) / 2;
  for (size_t row = 0; row < rows; ++row) {
    text +=
        row + rows < narrow ? cell(half_line(row), kHalf) + half_line(row + rows) : half_line(row);
    text += '\n';
  }
  for (const LegendEntry& entry : std::span(entries).subspan(narrow))
    text += definition(entry.first, entry.second, column);
  return text;
}

class Legend {
 public:
  void add_columns(const CaseTable& table) {
    for (const suite::Axis* axis : table.varying_axes())
      add(axis->label, axis->help.substr(0, axis->help.find(';')));
    for (const CaseTable::CheckColumn& column : table.check_columns())
      add(column.head, column.legend);
  }

  void add_cells(const CaseTable& table, const run::CaseResult& result) {
    for (const CaseTable::CheckColumn& column : table.check_columns())
      add_mark(meaning_of_cell(cell_text(result, column.name), column));
  }

  void add_mark(const std::string& text) { verify::add_once(text, marks_); }

  std::string text() const {
    if (entries_.empty() && marks_.empty()) return "";
    return "\n" + in_two_columns(entries_) +
           (marks_.empty() ? "" : paragraph("  ", fmt::format("{}", fmt::join(marks_, " "))));
  }

 private:
  void add(std::string_view head, std::string_view meaning) {
    LegendEntry entry(head, meaning);
    if (std::ranges::find(entries_, entry) == entries_.end()) entries_.push_back(std::move(entry));
  }

  std::vector<LegendEntry> entries_;
  std::vector<std::string> marks_;
};

}  // namespace

std::string legend_text(std::span<const suite::Case> cases,
                        const std::vector<run::CaseResult>& results) {
  Legend legend;
  while (!cases.empty()) {
    const CaseTable table(cases);
    legend.add_columns(table);
    for (const run::CaseResult& result : results) {
      if (result.test->suite == cases.front().suite) legend.add_cells(table, result);
    }
    cases = cases.subspan(table.cases().size());
  }
  if (std::ranges::count(results, verify::Status::xfail, &run::CaseResult::status) > 0)
    legend.add_mark("xfail: failed as expected.");
  return legend.text();
}

}  // namespace optbench::report
