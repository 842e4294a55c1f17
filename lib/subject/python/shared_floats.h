#pragma once

#include <fmt/format.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstring>
#include <string>

#include "lib/core/errors.h"

namespace optbench::subject {

// Memory that a child process can map too, through path(). Unwritten pages take no room.
class SharedFloats {
 public:
  explicit SharedFloats(int64_t count)
      : bytes_(static_cast<size_t>(count) * sizeof(float)),
        descriptor_(memfd_create("optbench", MFD_CLOEXEC)) {
    if (descriptor_ >= 0 && ftruncate(descriptor_, static_cast<off_t>(bytes_)) == 0)
      data_ = mmap(nullptr, bytes_, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor_, 0);
    if (data_ != MAP_FAILED) return;
    const std::string cause = std::strerror(errno);
    close(descriptor_);
    throw ResourceError("cannot share memory with a child process: " + cause);
  }
  SharedFloats(const SharedFloats&) = delete;
  SharedFloats& operator=(const SharedFloats&) = delete;
  ~SharedFloats() {
    munmap(data_, bytes_);
    close(descriptor_);
  }

  std::string path() const { return fmt::format("/proc/{}/fd/{}", getpid(), descriptor_); }
  // Frees the pages, in the child too. They then read as zeros.
  void discard() const { madvise(data_, bytes_, MADV_REMOVE); }
  float* data() const { return static_cast<float*>(data_); }

 private:
  size_t bytes_;
  int descriptor_;
  void* data_ = MAP_FAILED;
};

}  // namespace optbench::subject
