#include "lib/core/io/file.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <cstdio>
#include <memory>
#include <random>
#include <system_error>

#include "lib/core/errors.h"
#include "lib/core/text.h"

namespace optbench {
namespace {

std::string last_error() { return std::generic_category().message(errno); }

[[noreturn]] void fail_to_read(const std::filesystem::path& path, std::string_view cause) {
  throw InputError(fmt::format("cannot read {}: {}", quote(path.string()), cause));
}

}  // namespace

// O_NONBLOCK: opening a pipe by mistake must not hang.
InputFile::InputFile(std::filesystem::path path)
    : path_(std::move(path)), descriptor_(open(path_.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK)) {
  if (descriptor_ < 0) fail_to_read(path_, last_error());
  struct stat status {};
  if (fstat(descriptor_, &status) != 0 || !S_ISREG(status.st_mode)) {
    close(descriptor_);
    fail_to_read(path_, "it is not a regular file");
  }
  size_ = static_cast<uint64_t>(status.st_size);
}

InputFile::~InputFile() { close(descriptor_); }

void InputFile::read(uint64_t offset, std::span<std::byte> bytes) const {
  while (!bytes.empty()) {
    const ssize_t done = pread(descriptor_, bytes.data(), bytes.size(), static_cast<off_t>(offset));
    if (done < 0 && errno == EINTR) continue;
    if (done <= 0) fail_to_read(path_, done == 0 ? "it ends too soon" : last_error());
    bytes = bytes.subspan(static_cast<size_t>(done));
    offset += static_cast<uint64_t>(done);
  }
}

std::string read_text(const std::filesystem::path& path, size_t max_bytes) {
  const std::unique_ptr<std::FILE, int (*)(std::FILE*)> file(std::fopen(path.c_str(), "rbe"),
                                                             &std::fclose);
  if (!file) fail_to_read(path, last_error());
  const auto require_within = [&](uint64_t size) {
    if (size > max_bytes)
      fail_to_read(path, "it is larger than " + with_byte_unit(static_cast<double>(max_bytes)));
  };
  if (struct stat status{}; fstat(fileno(file.get()), &status) == 0 && S_ISREG(status.st_mode))
    require_within(static_cast<uint64_t>(status.st_size));
  std::string text;
  std::array<char, 1 << 16> piece{};
  while (const size_t count = std::fread(piece.data(), 1, piece.size(), file.get())) {
    text.append(piece.data(), count);
    require_within(text.size());
  }
  if (std::ferror(file.get()) != 0) fail_to_read(path, last_error());
  return text;
}

bool sync_folder(const std::filesystem::path& folder) {
  const int descriptor = open(folder.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
  if (descriptor < 0) return false;
  const bool synced = fsync(descriptor) == 0 || errno == EINVAL || errno == ENOTSUP;
  close(descriptor);
  return synced;
}

AtomicFile::AtomicFile(std::filesystem::path path)
    : path_(std::move(path)),
      draft_(path_.parent_path() / fmt::format(".optbench-{:08x}{:08x}.part",
                                               std::random_device()(), std::random_device()())) {
  descriptor_ = open(draft_.path().c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
  if (descriptor_ < 0) fail(errno);
}

AtomicFile::~AtomicFile() { close(descriptor_); }

void AtomicFile::write(uint64_t offset, std::span<const std::byte> bytes) {
  while (!bytes.empty()) {
    const ssize_t done =
        pwrite(descriptor_, bytes.data(), bytes.size(), static_cast<off_t>(offset));
    if (done < 0 && errno == EINTR) continue;
    if (done < 0) fail(errno);
    bytes = bytes.subspan(static_cast<size_t>(done));
    offset += static_cast<uint64_t>(done);
  }
}

void AtomicFile::replace() {
  struct stat old {};
  if (stat(path_.c_str(), &old) == 0) fchmod(descriptor_, old.st_mode & 0777);
  if (fsync(descriptor_) != 0) fail(errno);
  if (rename(draft_.path().c_str(), path_.c_str()) != 0) fail(errno);
}

// Not link() or RENAME_NOREPLACE, each of which some of the file systems on clusters lack.
void AtomicFile::create() {
  if (struct stat taken{}; lstat(path_.c_str(), &taken) == 0) fail(EEXIST);
  if (rename(draft_.path().c_str(), path_.c_str()) != 0) fail(errno);
}

void AtomicFile::fail(int code) const {
  throw WriteError(fmt::format("cannot write {}: {}", quote(path_.string()),
                               std::generic_category().message(code)),
                   code);
}

}  // namespace optbench
