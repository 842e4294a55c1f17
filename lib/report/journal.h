// A file beside a report, to which each case is appended as it ends. It is removed once the report
// is written, so one that remains is of a run that was killed or is still going.
#pragma once

#include <filesystem>
#include <map>
#include <optional>

#include "lib/report/document.h"

namespace optbench::report {

std::filesystem::path journal_of(const std::filesystem::path& report);

// Rebuilds a report from the journal beside the path `report`. Cases that the journal lacks are
// errors, marked as unfinished. Returns none if there is no journal.
std::optional<Document> read_journal(const std::filesystem::path& report);

// Reads the journal if there is one, since the report itself is then an older run's; and otherwise
// the report. Throws InputError.
Document read_latest(const std::filesystem::path& report);

// Renames the report's journal to FILE.journal.old, unless a run is still writing it.
void set_journal_aside(const std::filesystem::path& report);

class Journal {
 public:
  // `head` is the report with no cases, `ids` are all of the run's, and `entries` those that are
  // already done. The new journal replaces an older one only once it holds `entries`, and never
  // replaces one that another run is still writing.
  Journal(const std::filesystem::path& report, const Document& head, const Document& ids,
          const std::map<std::string, Document>& entries);
  Journal(const Journal&) = delete;
  Journal& operator=(const Journal&) = delete;
  ~Journal();

  // Returns why the entry could not be written, or an empty string. An entry that could not be
  // written is tried again at the next append().
  std::string append(const Document& entry);
  void remove();

 private:
  std::filesystem::path path_;
  int descriptor_ = -1;
  std::string waiting_;
  std::string problem_;
};

}  // namespace optbench::report
