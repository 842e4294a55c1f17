// Files that are read and written at offsets, from any thread.
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <span>
#include <string>
#include <string_view>

namespace optbench {

// A regular file. Every failure is an InputError that names it.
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

// Also reads a pipe. Throws InputError past `max_bytes`.
std::string read_text(const std::filesystem::path& path, size_t max_bytes);

// Makes the names in a folder outlast a crash, where its file system can. False on an error.
bool sync_folder(const std::filesystem::path& folder);

// Appears under its name whole or not at all. Every failure is a ResourceError that names it.
class AtomicFile {
 public:
  explicit AtomicFile(std::filesystem::path path);
  AtomicFile(const AtomicFile&) = delete;
  AtomicFile& operator=(const AtomicFile&) = delete;
  ~AtomicFile();

  void write(uint64_t offset, std::span<const std::byte> bytes);
  // Syncs first, so that a crash leaves the old file or the new one.
  void replace();
  // Fails if the name is taken.
  void create();

 private:
  void name_draft();
  [[noreturn]] void fail() const;

  std::filesystem::path path_;
  std::filesystem::path draft_;
  int descriptor_ = -1;
  bool named_ = false;
};

}  // namespace optbench
