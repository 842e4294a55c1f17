#pragma once

#include <span>
#include <string>
#include <vector>

#include "lib/run/case_result.h"

namespace optbench::report {

// A check's value in a few characters, and a status in a cell.
std::string check_text(const suite::CaseResult& result, std::string_view name);
std::string status_text(verify::Status status, bool colour);

// One suite's results, a row for each case. Only the axes that vary get a column.
class CaseTable {
 public:
  struct CheckColumn {
    std::string_view name;
    std::string_view head;
    size_t width;
  };

  explicit CaseTable(std::span<const suite::Case> cases);

  // What the cases share, then the column heads.
  std::string heading() const;
  std::string row(size_t number, const suite::CaseResult& result, bool colour) const;

 private:
  struct Column {
    const suite::Axis* axis;
    size_t width;
    std::string usual = {};  // that of over two cases in three, or else the default
  };

  std::span<const suite::Case> cases_;
  std::vector<Column> columns_;
  std::vector<CheckColumn> checks_;
  size_t fixed_width_ = 0;  // of all but the axes
  // With too many columns for the page, a row ends in the values that are not the usual ones
  // instead.
  bool fits_ = true;
};

}  // namespace optbench::report
