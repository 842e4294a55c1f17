// The watches that record into one folder at the same time, as on the nodes of one job. They share
// one id, and one of them judges the trace when all their commands have ended.
//
// They meet in FOLDER/.watch/N, where N counts the groups that the folder has had:
//   id         the id that their recorders write into the logs
//   watch-*    each member's record, which it rewrites every few seconds to show that it is alive
//   closed     made before judging; a watch that comes later founds group N + 1
//   verdict    what the judge hands to the others
// Only renames and exclusive files decide anything, since locks may not reach across nodes.
#pragma once

#include <condition_variable>
#include <filesystem>
#include <map>
#include <mutex>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include "lib/core/io/json.h"

namespace optbench::cli {

class WatchGroup {
 public:
  // Joins the folder's group if that is still open, and else founds one. The folder must exist.
  // Throws InputError if it cannot be written, or holds a malformed log.
  explicit WatchGroup(const std::filesystem::path& folder);
  WatchGroup(const WatchGroup&) = delete;
  WatchGroup& operator=(const WatchGroup&) = delete;
  ~WatchGroup();

  // The founder's start in microseconds since the epoch, but above every id in the folder.
  int64_t id() const { return id_; }
  bool is_founder() const { return is_founder_; }
  const std::string& host() const { return host_; }

  // `failure` is as "exited with status 1", or empty.
  void note_end_of_command(const std::string& failure);
  // The hosts of the living members whose commands are still running.
  std::vector<std::string> running_hosts();
  // True once all commands have ended and this is the first living member. It never waits.
  bool is_turn_to_judge();
  // A sentence for each command that failed, and for each watch that died before its command ended.
  std::vector<std::string> failures();

  void publish(const std::string& verdict);
  std::optional<std::string> published() const;

 private:
  struct Member {
    std::string host;
    bool is_alive = false;
    bool has_ended = false;  // its command has
    std::string failure;
    std::filesystem::file_time_type heard;  // when it last wrote its record
  };

  bool try_to_join(const std::filesystem::path& draft);
  bool try_to_found(const std::filesystem::path& draft, int64_t number);
  bool has_living_member(const std::filesystem::path& group) const;
  Member read_member(const std::filesystem::path& path) const;
  // The other members, in the order in which they would judge.
  std::vector<std::filesystem::path> others() const;
  // As read_member, but it reads the record of a member whose command has ended only once.
  Member last_word_of(const std::filesystem::path& path);
  void write_record(const Json& changes = Json::object());
  std::filesystem::file_time_type own_time() const;

  std::filesystem::path trace_;
  std::string host_;
  std::string name_;
  std::filesystem::path place_;
  int64_t id_ = 0;
  bool is_founder_ = false;
  int descriptor_ = -1;  // of its own record
  std::filesystem::file_time_type joined_;
  std::map<std::filesystem::path, Member> ended_;

  std::mutex mutex_;  // guards the two below
  Json record_;
  bool is_leaving_ = false;
  std::condition_variable left_;
  std::thread heartbeat_;
};

}  // namespace optbench::cli
