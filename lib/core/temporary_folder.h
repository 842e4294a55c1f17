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

// Removes a file, or a folder and its contents, when it goes out of scope.
class TemporaryPath {
 public:
  explicit TemporaryPath(std::filesystem::path path) : path_(std::move(path)) {
    const std::lock_guard lock(mutex_);
    in_use_.insert(path_);
  }
  TemporaryPath(const TemporaryPath&) = delete;
  TemporaryPath& operator=(const TemporaryPath&) = delete;
  ~TemporaryPath() {
    std::error_code ignored;
    std::filesystem::remove_all(path_, ignored);
    const std::lock_guard lock(mutex_);
    in_use_.erase(path_);
  }

  // Removes every live path, for a process that is about to exit without unwinding. The lock is
  // never released, so a thread that then makes another blocks forever.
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

// A fresh folder under `parent`, which is TMPDIR by default.
class TemporaryFolder : public TemporaryPath {
 public:
  explicit TemporaryFolder(const std::filesystem::path& parent = {})
      : TemporaryPath(make_in(parent)) {}

 private:
  static std::string make_in(const std::filesystem::path& parent) {
    std::error_code error;
    std::string name =
        (parent.empty() ? std::filesystem::temp_directory_path(error) : parent) / "optbench-XXXXXX";
    if (!error && mkdtemp(name.data()) == nullptr) error.assign(errno, std::generic_category());
    if (!error) return name;
    throw ResourceError("cannot make a temporary folder " +
                        (parent.empty() ? "(set TMPDIR)" : "in " + quote(parent.string())) + ": " +
                        error.message());
  }
};

}  // namespace optbench
