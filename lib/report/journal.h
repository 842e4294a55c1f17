// A file beside a report, to which each case is appended as it ends. It is removed once the report
// is written, so one that remains is of a run that was killed or is still going.
#pragma once

#include <filesystem>
#include <map>
#include <optional>

#include "lib/report/document.h"

namespace optbench::report {

std::filesystem::path journal_of(const std::filesystem::path& report);

// The report that the journal beside this one stands for, with its other cases unfinished. Empty if
// there is none.
std::optional<Document> read_journal(const std::filesystem::path& report);

// That, if there is one, since the report itself is then an older run's. Throws InputError.
Document read_latest(const std::filesystem::path& report);

// Gives it the suffix ".old", unless a live run has it.
void set_journal_aside(const std::filesystem::path& report);

class Journal {
 public:
  // `head` is the report with no cases, `ids` are all of the run's, and `entries` those that are
  // done. It takes an older journal's place only once it holds them, and never a live run's.
  Journal(const std::filesystem::path& report, const Document& head, const Document& ids,
          const std::map<std::string, Document>& entries);
  Journal(const Journal&) = delete;
  Journal& operator=(const Journal&) = delete;
  ~Journal();

  // What cannot be written is tried again with the next. Gives the cause, or else nothing.
  std::string append(const Document& entry);
  void remove();

 private:
  std::string flush();

  std::filesystem::path path_;
  int descriptor_ = -1;
  std::string waiting_;
  std::string problem_;
};

}  // namespace optbench::report
