#include <fmt/format.h>
#include <fmt/ranges.h>

#include <map>

#include "lib/core/io/json.h"
#include "lib/report/export/escapes.h"
#include "lib/report/export/exports.h"

namespace optbench::report {
namespace {

// Columns come in groups, and within one in the order that they first appear.
class Sheet {
 public:
  void start_row() { rows_.emplace_back(); }

  void set(int group, const std::string& column, const Document& value) {
    if (value.is_structured()) return;
    const Place place = places_.try_emplace(column, group, places_.size()).first->second;
    if (!value.is_null())
      rows_.back()[place] =
          csv_text(value.is_string() ? value.get<std::string>() : to_json_text(value));
  }

  std::string text() const {
    std::map<Place, std::string> heads;
    for (const auto& [column, place] : places_) heads[place] = csv_text(column);
    const auto line = [&](const std::map<Place, std::string>& row) {
      std::vector<std::string> cells;
      cells.reserve(heads.size());
      for (const auto& head : heads)
        cells.push_back(row.contains(head.first) ? row.at(head.first) : "");
      return fmt::format("{}\r\n", fmt::join(cells, ","));
    };
    std::string text = heads.empty() ? "id,suite,status\r\n" : line(heads);
    for (const auto& row : rows_) text += line(row);
    return text;
  }

 private:
  using Place = std::pair<int, size_t>;

  std::map<std::string, Place> places_;
  std::vector<std::map<Place, std::string>> rows_;
};

}  // namespace

std::string csv_table(const SavedReport& report) {
  Sheet sheet;
  for (size_t index = 0; index < report.results().size(); ++index) {
    const Document& entry = report.entry(index);
    sheet.start_row();
    for (const char* key : {"id", "suite", "status", "reason"})
      sheet.set(0, key, member(entry, key));
    for (const auto& item : entry.at("config").items()) sheet.set(1, item.key(), item.value());
    for (const Document& check : member(entry, "checks")) {
      sheet.set(2, text_in(check, "name") + "_status", check.at("status"));
      sheet.set(2, text_in(check, "name") + "_value", check.at("value"));
    }
    for (const auto& item : entry.at("metrics").items()) sheet.set(3, item.key(), item.value());
    sheet.set(4, "device", member(member(entry, "tested"), "device"));
    sheet.set(4, "digest", member(entry, "digest"));
    sheet.set(4, "warnings",
              fmt::format("{}", fmt::join(report.results()[index].findings.warnings, "; ")));
    sheet.set(4, "repro", member(entry, "repro"));
  }
  return sheet.text();
}

}  // namespace optbench::report
