#pragma once

#include <cerrno>
#include <cstdlib>
#include <filesystem>
#include <mutex>
#include <set>
#include <string>
#include <system_error>

#include "lib/core/errors.h"
#include "lib/core/text.h"

namespace optbench {

// Creates a fresh folder under `parent` (by default TMPDIR), and removes it with its contents.
class TemporaryFolder {
 public:
  explicit TemporaryFolder(const std::filesystem::path& parent = {}) {
    std::error_code error;
    std::string name =
        (parent.empty() ? std::filesystem::temp_directory_path(error) : parent) / "optbench-XXXXXX";
    if (!error && mkdtemp(name.data()) == nullptr) error.assign(errno, std::generic_category());
    if (error) {
      throw ResourceError("cannot make a temporary folder " +
                          (parent.empty() ? "(set TMPDIR)" : "in " + quote(parent.string())) +
                          ": " + error.message());
    }
    path_ = name;
    const std::lock_guard lock(mutex_);
    in_use_.insert(path_);
  }
  TemporaryFolder(const TemporaryFolder&) = delete;
  TemporaryFolder& operator=(const TemporaryFolder&) = delete;
  ~TemporaryFolder() {
    std::error_code ignored;
    std::filesystem::remove_all(path_, ignored);
    const std::lock_guard lock(mutex_);
    in_use_.erase(path_);
  }

  // Removes every live folder, for a process that is about to exit without unwinding. The lock is
  // never released, so a thread that then creates another folder blocks forever.
  static void remove_all_in_use() {
    mutex_.lock();
    std::error_code ignored;
    for (const std::filesystem::path& path : in_use_) std::filesystem::remove_all(path, ignored);
  }

  const std::filesystem::path& path() const { return path_; }

 private:
  static inline std::mutex mutex_;  // guards in_use_
  static inline std::set<std::filesystem::path> in_use_;
  std::filesystem::path path_;
};

}  // namespace optbench
