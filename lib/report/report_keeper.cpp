#include "lib/report/report_keeper.h"

#include <fmt/format.h>

#include "lib/core/errors.h"
#include "lib/core/text.h"
#include "lib/report/json_report.h"
#include "lib/report/saved_report.h"
#include "lib/report/terminal/text_layout.h"
#include "lib/subject/python/python_subject.h"

namespace optbench::report {
namespace {

// Of the code that an entry's Python subject had loaded, a file or package that is no longer the
// same; empty if there is none. `current` keeps each stamp, since most entries have the same
// places.
std::string changed_code(const Document& entry, subject::CodeStamps& current) {
  for (const auto& [place, stamp] : member(entry, "subject_code").items()) {
    if (!current.contains(place)) current[place] = subject::stamp_of(place);
    if (current[place].empty() || stamp != current[place]) return place;
  }
  return "";
}

// A Python subject that refused its case has named no code, and may take the case now.
bool has_unknown_code(const Document& entry) {
  const Document& name = member(entry.at("config"), "subject");
  return name.is_string() && subject::is_python_subject(name.get<std::string>()) &&
         member(entry, "subject_code").empty();
}

}  // namespace

SavedEntries entries_to_resume(const Destination& destination, const Document& head,
                               std::string& note) {
  if (!destination.is_replaceable()) throw InputError("--resume needs --json to be a file");
  std::optional<Document> document = read_journal(destination.path());
  std::error_code ignored;
  if (!document && std::filesystem::exists(destination.path(), ignored))
    document = read_document(destination.path());
  note = "there is nothing to resume, so every case runs";
  if (!document) return {};
  const SavedReport earlier(std::move(*document), destination.path().string());
  note = "the earlier run had another build, machine, files or cases, so every case runs again";
  if (member(earlier.document(), "run_key") != head.at("run_key")) return {};
  SavedEntries entries;
  subject::CodeStamps stamps;
  std::string changed;
  for (size_t index = 0; index < earlier.results().size(); ++index) {
    const run::CaseResult& result = earlier.results()[index];
    const Document& entry = earlier.entry(index);
    if (result.status == verify::Status::error || has_unknown_code(entry)) continue;
    if (const std::string place = changed_code(entry, stamps); !place.empty()) {
      changed = place;
    } else {
      entries[result.test->id] = entry;
    }
  }
  note = fmt::format("{} of {} are taken from the earlier run", entries.size(),
                     counted(std::ssize(earlier.results()), "case"));
  if (!changed.empty()) note += fmt::format("; the subject's code has changed: {}", quote(changed));
  return entries;
}

ReportKeeper::ReportKeeper(Document head, const suite::Selection& selection,
                           const Destination& destination, SavedEntries resumed,
                           run::ResultSink& next, std::ostream& notes)
    : head_(std::move(head)),
      selection_(selection),
      next_(next),
      notes_(notes),
      entries_(std::move(resumed)) {
  if (!destination.is_replaceable()) return;
  Document ids = Document::array();
  for (const suite::Case& test : selection.cases) ids.push_back(test.id);
  journal_.emplace(destination.path(), head_, ids, entries_);
}

void ReportKeeper::save_case(const run::CaseResult& result) {
  if (result.is_saved) return;
  Document entry = case_json(result);
  if (result.tested && result.tested->code) entry["subject_code"] = *result.tested->code;
  const std::lock_guard lock(mutex_);
  const std::string problem = journal_ ? journal_->append(entry) : "";
  entries_[as_in_json(result.test->id)] = std::move(entry);
  if (!problem.empty() && !std::exchange(has_complained_, true))
    notes_ << paragraph("Note: ",
                        "cannot keep the journal, so a kill would lose finished cases: " + problem);
}

Document ReportKeeper::report(const std::string& reason, bool strict) {
  const std::lock_guard lock(mutex_);
  Document document = head_;
  for (const suite::Case& test : selection_.cases) {
    const auto found = entries_.find(as_in_json(test.id));
    document["cases"].push_back(
        found != entries_.end() ? found->second : case_json(run::unfinished_result(test, reason)));
  }
  sum_up(document, strict);
  return document;
}

void ReportKeeper::discard_journal() {
  const std::lock_guard lock(mutex_);
  if (journal_) journal_->remove();
}

}  // namespace optbench::report
