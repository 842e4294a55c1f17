#include "lib/report/journal.h"

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <cerrno>
#include <fstream>
#include <map>
#include <system_error>
#include <utility>

#include "lib/core/errors.h"
#include "lib/core/io/json.h"
#include "lib/core/text.h"
#include "lib/report/saved_report.h"

namespace optbench::report {
namespace {

constexpr int kJournalVersion = 1;

// False only where another process has it: some network file systems have no locks.
bool try_to_lock(int descriptor) {
  return flock(descriptor, LOCK_EX | LOCK_NB) == 0 || errno != EWOULDBLOCK;
}

bool is_in_use(const std::filesystem::path& path) {
  const int descriptor = open(path.c_str(), O_RDWR | O_CLOEXEC);
  if (descriptor < 0) return false;
  const bool is_free = try_to_lock(descriptor);
  close(descriptor);
  return !is_free;
}

// A line of the journal, parsed; null if a kill cut it short.
Document line_of(const std::string& line) {
  try {
    screen_json(line, "");
    return Document::parse(line);
  } catch (const InputError&) {
    return {};
  }
}

Document unfinished_entry(const std::string& id) {
  return {{"id", id},
          {"suite", id.substr(0, id.find('/'))},
          {"config", Document::object()},
          {"status", "error"},
          {"reason", "the run ended before this case did"},
          {"finished", false},
          {"tested", nullptr},
          {"digest", nullptr},
          {"repro", ""},
          {"checks", Document::array()},
          {"metrics", Document::object()},
          {"warnings", Document::array()}};
}

}  // namespace

std::filesystem::path journal_of(const std::filesystem::path& report) {
  std::error_code error;
  const std::filesystem::path real = std::filesystem::canonical(report, error);
  return (error ? report : real).string() + ".journal";
}

std::optional<Document> read_journal(const std::filesystem::path& report) {
  std::ifstream file(journal_of(report));
  if (!file) return std::nullopt;
  std::string line;
  std::getline(file, line);
  const Document first = line_of(line);
  if (!first.is_object()) {
    return Document{{"format", "optbench-report"},
                    {"version", kReportVersion},
                    {"environment", Document::object()},
                    {"incomplete", "a later run could not write its journal or its report"},
                    {"cases", Document::array()}};
  }
  if (member(first, "format") != "optbench-journal" ||
      member(first, "version") != kJournalVersion || !member(first, "ids").is_array() ||
      !member(first, "report").is_object())
    throw InputError(quote(journal_of(report).string()) +
                     " is not a journal that this optbench reads");
  std::map<std::string, Document> entries;
  while (std::getline(file, line)) {
    Document entry = line_of(line);
    if (entry.is_object() && member(entry, "id").is_string())
      entries[text_in(entry, "id")].swap(entry);
  }
  Document document = first.at("report");
  document["incomplete"] = "its run was killed, or is still going";
  document["cases"] = Document::array();
  for (const Document& saved : first.at("ids")) {
    const std::string id = saved.is_string() ? saved.get<std::string>() : "";
    const auto found = entries.find(id);
    document["cases"].push_back(found == entries.end() ? unfinished_entry(id) : found->second);
  }
  return document;
}

Document read_latest(const std::filesystem::path& report) {
  std::optional<Document> unfinished = read_journal(report);
  return unfinished ? std::move(*unfinished) : read_document(report);
}

void set_journal_aside(const std::filesystem::path& report) {
  const std::filesystem::path path = journal_of(report);
  std::error_code ignored;
  if (!is_in_use(path)) std::filesystem::rename(path, path.string() + ".old", ignored);
}

Journal::Journal(const std::filesystem::path& report, const Document& head, const Document& ids,
                 const std::map<std::string, Document>& entries)
    : path_(journal_of(report)) {
  if (is_in_use(path_)) {
    problem_ = "another run is writing the same report";
    return;
  }
  std::error_code ignored;
  const bool has_older = std::filesystem::exists(path_, ignored);
  const std::string first_name = path_.string() + (has_older ? ".new" : "");
  descriptor_ = open(first_name.c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0666);
  if (descriptor_ < 0) {
    problem_ = std::generic_category().message(errno);
    return;
  }
  try_to_lock(descriptor_);
  problem_ = append({{"format", "optbench-journal"},
                     {"version", kJournalVersion},
                     {"report", head},
                     {"ids", ids}});
  for (const auto& entry : entries) problem_ = append(entry.second);
  if (!has_older) return;
  if (problem_.empty()) {
    set_journal_aside(report);
    std::filesystem::rename(first_name, path_, ignored);
  } else {
    unlink(first_name.c_str());
    close(std::exchange(descriptor_, -1));
  }
}

Journal::~Journal() {
  if (descriptor_ >= 0) close(descriptor_);
}

std::string Journal::append(const Document& entry) {
  if (descriptor_ < 0) return problem_;
  waiting_ += to_json_text(entry) + "\n";
  while (!waiting_.empty()) {
    const ssize_t done = write(descriptor_, waiting_.data(), waiting_.size());
    if (done < 0 && errno != EINTR) return std::generic_category().message(errno);
    waiting_.erase(0, static_cast<size_t>(std::max<ssize_t>(done, 0)));
  }
  return "";
}

void Journal::remove() {
  if (descriptor_ < 0) return;
  unlink(path_.c_str());
  close(std::exchange(descriptor_, -1));
}

}  // namespace optbench::report
