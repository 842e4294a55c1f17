#pragma once

#include <span>
#include <string>
#include <vector>

#include "lib/run/case_result.h"

namespace optbench::report {

// The outcome of one check in a few characters, such as "equal", "ok" or "7.0e-02!".
std::string check_text(const run::CaseResult& result, std::string_view name);
// For a trace or a checkpoint, which has no table: "update ok, gradients FAILED".
std::string checks_in_words(const run::CaseResult& result);
// The word for a status, padded to its column.
std::string status_text(verify::Status status, bool colour);

// What a result shows in a column of its table: a check's outcome, or a figure of `bench`.
std::string cell_text(const run::CaseResult& result, std::string_view column);

// One suite's results, a row for each case. Only the axes that vary get a column.
class CaseTable {
 public:
  struct CheckColumn {
    std::string_view name;
    std::string_view head;
    size_t width;
    std::string_view legend;
  };

  // The table of the suite that `cases` begins with.
  explicit CaseTable(std::span<const suite::Case> cases);

  std::span<const suite::Case> cases() const { return cases_; }
  const std::vector<CheckColumn>& check_columns() const { return checks_; }
  // The axes that vary, and so are shown for each case.
  std::vector<const suite::Axis*> varying_axes() const;

  // What the cases share, then the column heads.
  std::string heading() const;
  std::string row(size_t number, const run::CaseResult& result, bool colour) const;

 private:
  struct Column {
    const suite::Axis* axis;
    size_t width;
    std::string usual = {};  // the value of over two cases in three, or else the default
  };

  std::span<const suite::Case> cases_;
  std::vector<Column> columns_;
  std::vector<CheckColumn> checks_;
  size_t fixed_width_ = 0;  // of all the columns that are not axes
  // With too many columns for the page, a row ends in the values that are not the usual ones
  // instead.
  bool fits_ = true;
};

}  // namespace optbench::report
