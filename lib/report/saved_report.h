// A report that was read back.
#pragma once

#include <deque>
#include <filesystem>
#include <set>

#include "lib/report/document.h"
#include "lib/run/case_result.h"

namespace optbench::report {

// The `status` of a stored case or check. Throws InputError for an unknown word.
verify::Status status_in(const Document& object);

// Reads a stored case back, as far as the terminal and the gate need it. Throws nlohmann's
// exceptions, or InputError.
run::CaseResult result_in(const Document& entry, const suite::Case& test);

struct SavedShard {
  size_t index;
  size_t count;
  std::string sweep;             // a key that all the shards of one sweep share
  std::set<std::string> others;  // the ids of the other shards' cases
};

class SavedReport {
 public:
  // Throws InputError, starting with `origin`, for anything that is not a whole report.
  SavedReport(Document document, std::string origin);
  SavedReport(const SavedReport&) = delete;
  SavedReport& operator=(const SavedReport&) = delete;

  const Document& document() const { return document_; }
  const std::string& origin() const { return origin_; }
  // One result for each stored case. Their Case has only an id, a suite and values.
  const std::vector<run::CaseResult>& results() const { return results_; }
  const Document& entry(size_t index) const { return document_.at("cases").at(index); }
  const std::optional<SavedShard>& shard() const { return shard_; }
  // Why the report does not hold every case of its run; empty if it does.
  std::string gap() const;

 private:
  Document document_;
  std::string origin_;
  std::optional<SavedShard> shard_;
  std::deque<suite::Case> cases_;
  std::vector<run::CaseResult> results_;
};

// Throws InputError unless the file holds a JSON object.
Document read_document(const std::filesystem::path& path);

}  // namespace optbench::report
