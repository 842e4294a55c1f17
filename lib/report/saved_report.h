// A report that was read back.
#pragma once

#include <deque>
#include <filesystem>
#include <set>

#include "lib/report/document.h"
#include "lib/run/case_result.h"

namespace optbench::report {

// All that the terminal shows of a result. Throws nlohmann's exceptions, or InputError.
suite::CaseResult result_in(const Document& entry, const suite::Case& test);

struct SavedShard {
  size_t index;
  size_t count;
  std::string sweep;
  std::set<std::string> others;
};

class SavedReport {
 public:
  // Throws InputError, starting with `origin`, for anything that is not a whole report.
  SavedReport(Document document, std::string origin);
  SavedReport(const SavedReport&) = delete;
  SavedReport& operator=(const SavedReport&) = delete;

  const Document& document() const { return document_; }
  const std::string& origin() const { return origin_; }
  // One for each entry. Their cases have only an id, a suite and values.
  const std::vector<suite::CaseResult>& results() const { return results_; }
  const Document& entry(size_t index) const { return document_.at("cases").at(index); }
  const std::optional<SavedShard>& shard() const { return shard_; }
  // Why it does not hold every case of its run; empty if it does.
  std::string gap() const;

 private:
  Document document_;
  std::string origin_;
  std::optional<SavedShard> shard_;
  std::deque<suite::Case> cases_;
  std::vector<suite::CaseResult> results_;
};

// Throws InputError unless the file holds a JSON object.
Document read_document(const std::filesystem::path& path);

}  // namespace optbench::report
