// Files that are read and written at offsets, from any thread.
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <span>
#include <string>

#include "lib/core/errors.h"
#include "lib/core/temporary_folder.h"

namespace optbench {

// A regular file that is open for reading. Every failure is an InputError that names the file.
class InputFile {
 public:
  explicit InputFile(std::filesystem::path path);
  InputFile(const InputFile&) = delete;
  InputFile& operator=(const InputFile&) = delete;
  ~InputFile();

  const std::filesystem::path& path() const { return path_; }
  uint64_t size() const { return size_; }
  void read(uint64_t offset, std::span<std::byte> bytes) const;

 private:
  std::filesystem::path path_;
  int descriptor_;
  uint64_t size_ = 0;
};

// All the bytes of a file or a pipe. Throws InputError if there are more than `max_bytes`.
std::string read_text(const std::filesystem::path& path, size_t max_bytes);

// Flushes a folder's entries to disk, so that a rename in it survives a crash. Returns false on an
// error, and true on a file system that cannot sync folders.
bool sync_folder(const std::filesystem::path& folder);

class WriteError : public ResourceError {
 public:
  WriteError(const std::string& message, int error_number)
      : ResourceError(message), code(error_number) {}

  int code;  // the errno, such as ENOSPC
};

// A file that appears under its name whole or not at all. It is written as a hidden draft,
// .optbench-*.part, in the same folder, and then renamed. Every failure is a WriteError.
class AtomicFile {
 public:
  explicit AtomicFile(std::filesystem::path path);
  AtomicFile(const AtomicFile&) = delete;
  AtomicFile& operator=(const AtomicFile&) = delete;
  // Removes the draft, if neither replace() nor create() has renamed it.
  ~AtomicFile();

  void write(uint64_t offset, std::span<const std::byte> bytes);
  // Syncs the draft and renames it over any old file, so that a crash leaves one of the two whole.
  void replace();
  // Renames the draft without syncing it. Fails if a file already has the name.
  void create();

 private:
  [[noreturn]] void fail(int code) const;

  std::filesystem::path path_;
  TemporaryPath draft_;
  int descriptor_ = -1;
};

}  // namespace optbench
