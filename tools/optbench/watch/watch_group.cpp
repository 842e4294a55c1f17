#include "tools/optbench/watch/watch_group.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <fstream>
#include <random>
#include <sstream>

#include "lib/core/io/file.h"
#include "lib/core/text.h"
#include "lib/step/trace/trace_search.h"

namespace optbench::cli {
namespace {

namespace fs = std::filesystem;

constexpr std::chrono::seconds kHeartbeat{3};
// Both times are those of files, so on most shared file systems they come from one clock.
constexpr std::chrono::seconds kSilenceOfTheDead{60};
// A record is rewritten in place at this length, so that a full disk cannot stop that.
constexpr size_t kRecordBytes = 512;
constexpr int kMostTriesToJoin = 100;

// The file's text; empty if it cannot be read.
std::string text_if_any(const fs::path& path) {
  std::ostringstream text;
  text << std::ifstream(path).rdbuf();
  return text.str();
}

std::string host_name() {
  std::array<char, 256> name{};
  gethostname(name.data(), name.size() - 1);
  return name.data();
}

// Processes with the same boot id share a kernel, and so see one another's locks.
const std::string& boot_id() {
  static const std::string id(trimmed(text_if_any("/proc/sys/kernel/random/boot_id")));
  return id;
}

int64_t microseconds_now() {
  return std::chrono::duration_cast<std::chrono::microseconds>(
             std::chrono::system_clock::now().time_since_epoch())
      .count();
}

// Names sort by the launcher's rank and then by age, so the first node writes the report.
std::string member_name() {
  std::optional<uint64_t> rank;
  for (const char* name :
       {"RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "NODE_RANK", "SLURM_PROCID"}) {
    if (const char* value = std::getenv(name); value != nullptr && !rank)
      rank = parse_unsigned(value);
  }
  return fmt::format("watch-{:06}-{}-{:08x}", rank.value_or(0), microseconds_now(),
                     std::random_device()());
}

std::vector<fs::path> records_in(const fs::path& group) {
  std::vector<fs::path> records;
  std::error_code ignored;
  for (const auto& entry : fs::directory_iterator(group, ignored)) {
    if (entry.path().filename().string().starts_with("watch-")) records.push_back(entry.path());
  }
  std::ranges::sort(records);
  return records;
}

std::map<int64_t, fs::path> groups_in(const fs::path& meeting_place) {
  std::map<int64_t, fs::path> groups;
  std::error_code ignored;
  for (const auto& entry : fs::directory_iterator(meeting_place, ignored)) {
    if (const std::optional<uint64_t> number = parse_unsigned(entry.path().filename().string()))
      groups[static_cast<int64_t>(*number)] = entry.path();
  }
  return groups;
}

// Opening a file asks a file server, where a mere look at its name may be answered from a cache.
bool can_be_opened(const fs::path& path) { return std::ifstream(path).is_open(); }

bool is_locked(const fs::path& path) {
  const int descriptor = open(path.c_str(), O_RDONLY | O_CLOEXEC);
  if (descriptor < 0) return false;
  const bool is_free = flock(descriptor, LOCK_SH | LOCK_NB) == 0;
  close(descriptor);
  return !is_free;
}

}  // namespace

WatchGroup::WatchGroup(const fs::path& folder)
    : trace_(folder), host_(host_name()), name_(member_name()) {
  const TemporaryPath draft(folder / ".watch" / ("." + name_));
  std::error_code error;
  fs::create_directories(draft.path(), error);
  if (!error) {
    descriptor_ = open((draft.path() / name_).c_str(), O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
    if (descriptor_ < 0) error.assign(errno, std::generic_category());
  }
  if (error)
    throw InputError(
        fmt::format("cannot record into {}: {}", quote(folder.string()), error.message()));
  const bool has_lock = flock(descriptor_, LOCK_EX | LOCK_NB) == 0;
  record_ = {{"host", host_}, {"locked_on", has_lock ? boot_id() : ""}};
  for (int tries = 0; !try_to_join(draft.path()); ++tries) {
    if (tries == kMostTriesToJoin)
      throw InputError(fmt::format("cannot record into {}: its folder .watch cannot be written",
                                   quote(folder.string())));
    std::this_thread::sleep_for(std::chrono::milliseconds(10 * tries));
  }
  heartbeat_ = std::thread([this] {
    std::unique_lock lock(mutex_);
    while (!left_.wait_for(lock, kHeartbeat, [this] { return is_leaving_; })) {
      lock.unlock();
      write_record();
      lock.lock();
    }
  });
}

WatchGroup::~WatchGroup() {
  {
    const std::lock_guard lock(mutex_);
    is_leaving_ = true;
  }
  left_.notify_one();
  heartbeat_.join();
  write_record({{"left", true}});
  close(descriptor_);
}

bool WatchGroup::try_to_join(const fs::path& draft) {
  write_record();
  joined_ = own_time();
  const std::map<int64_t, fs::path> groups = groups_in(draft.parent_path());
  if (groups.empty()) return try_to_found(draft, 1);
  const auto& [number, group] = *groups.rbegin();
  if (can_be_opened(group / "closed") || !has_living_member(group))
    return try_to_found(draft, number + 1);
  const std::optional<uint64_t> id = parse_unsigned(text_if_any(group / "id"));
  if (!id || rename((draft / name_).c_str(), (group / name_).c_str()) != 0) return false;
  // The judge closes the group and then lists it, and a newcomer enters and then looks whether it
  // is closed. So at least one of them sees the other.
  if (can_be_opened(group / "closed")) {
    rename((group / name_).c_str(), (draft / name_).c_str());
    return false;
  }
  place_ = group;
  id_ = static_cast<int64_t>(*id);
  return true;
}

bool WatchGroup::try_to_found(const fs::path& draft, int64_t number) {
  // The nodes' clocks may differ, and `check` takes the highest id for the newest.
  id_ = std::max(microseconds_now(), subject::newest_watch_in(trace_) + 1);
  if (!(std::ofstream(draft / "id") << id_ << std::flush)) return false;
  place_ = draft.parent_path() / std::to_string(number);
  // This fails if another watch has just founded the group, whose folder is never empty.
  if (rename(draft.c_str(), place_.c_str()) != 0) return false;
  is_founder_ = true;
  for (const auto& [earlier, group] : groups_in(draft.parent_path())) {
    std::error_code ignored;
    if (earlier < number && !has_living_member(group)) fs::remove_all(group, ignored);
  }
  return true;
}

bool WatchGroup::has_living_member(const fs::path& group) const {
  return std::ranges::any_of(records_in(group),
                             [&](const fs::path& path) { return read_member(path).is_alive; });
}

void WatchGroup::write_record(const Json& changes) {
  const std::lock_guard lock(mutex_);
  record_.update(changes);
  const std::string text = fmt::format("{:<{}}", to_json_text(record_), kRecordBytes);
  // If this fails for good, the others take this watch for dead, and give no verdict.
  if (pwrite(descriptor_, text.data(), text.size(), 0) > 0) fdatasync(descriptor_);
}

fs::file_time_type WatchGroup::own_time() const {
  struct stat status {};
  fstat(descriptor_, &status);
  return fs::file_time_type::clock::from_sys(std::chrono::sys_time<std::chrono::nanoseconds>(
      std::chrono::seconds(status.st_mtim.tv_sec) +
      std::chrono::nanoseconds(status.st_mtim.tv_nsec)));
}

WatchGroup::Member WatchGroup::read_member(const fs::path& path) const {
  // A record that is caught in mid-write reads as that of a member whose command is running.
  const Json record = Json::parse(text_if_any(path), nullptr, false);
  const auto text_at = [&](const char* key) {
    return record.contains(key) ? scalar_text(record[key]) : "";
  };
  std::error_code missing;
  Member member{text_at("host"), false, record.contains("failure"), text_at("failure"),
                fs::last_write_time(path, missing)};
  if (missing || record.contains("left")) return member;
  const bool shares_locks = !boot_id().empty() && text_at("locked_on") == boot_id();
  member.is_alive = shares_locks ? is_locked(path) : own_time() - member.heard < kSilenceOfTheDead;
  return member;
}

WatchGroup::Member WatchGroup::last_word_of(const fs::path& path) {
  if (const auto known = ended_.find(path); known != ended_.end()) return known->second;
  Member member = read_member(path);
  if (member.has_ended) ended_[path] = member;
  return member;
}

std::vector<fs::path> WatchGroup::others() const {
  std::vector<fs::path> records = records_in(place_);
  std::erase(records, place_ / name_);
  return records;
}

void WatchGroup::note_end_of_command(const std::string& failure) {
  write_record({{"failure", failure}});
}

std::vector<std::string> WatchGroup::running_hosts() {
  std::vector<std::string> hosts;
  for (const fs::path& path : others()) {
    const Member member = last_word_of(path);
    if (member.is_alive && !member.has_ended) hosts.push_back(member.host);
  }
  return hosts;
}

bool WatchGroup::is_turn_to_judge() {
  const auto is_first_and_last = [&] {
    const auto comes_before = [&](const fs::path& path) {
      return path.filename() < name_ && read_member(path).is_alive;
    };
    return std::ranges::none_of(others(), comes_before) && running_hosts().empty();
  };
  if (!is_first_and_last()) return false;
  std::ofstream(place_ / "closed").flush();
  return is_first_and_last();
}

std::vector<std::string> WatchGroup::failures() {
  std::vector<std::string> sentences;
  const std::vector<fs::path> records = others();
  {
    const std::lock_guard lock(mutex_);
    if (const std::string own = record_.value("failure", ""); !own.empty())
      sentences.push_back(
          fmt::format("the command {}{}", records.empty() ? "" : "on " + host_ + " ", own));
  }
  for (const fs::path& path : records) {
    const Member member = last_word_of(path);
    if (!member.failure.empty())
      sentences.push_back(fmt::format("the command on {} {}", member.host, member.failure));
    // A job that is killed on other nodes and started again at once finds its dead watches here.
    const bool is_of_earlier_job = member.heard < joined_ - kHeartbeat;
    if (!member.has_ended && !is_of_earlier_job)
      sentences.push_back(fmt::format("the watch on {} ended before its command", member.host));
  }
  return sentences;
}

void WatchGroup::publish(const std::string& verdict) {
  if (others().empty()) return;
  // If the verdict cannot be handed on, the next member judges for itself once this one has left.
  resource_problem([&] {
    AtomicFile file(place_ / "verdict");
    file.write(0, std::as_bytes(std::span(verdict)));
    file.replace();
  });
}

std::optional<std::string> WatchGroup::published() const {
  std::string verdict = text_if_any(place_ / "verdict");
  return verdict.empty() ? std::nullopt : std::optional(std::move(verdict));
}

}  // namespace optbench::cli
