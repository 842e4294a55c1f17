#pragma once

#include "lib/subject/forwarding_backend.h"

namespace optbench::subject {

// Counts the bytes allocated through it, which leaves out the inner back end's own tables.
class MeteredBackend final : public ForwardingBackend {
 public:
  using ForwardingBackend::ForwardingBackend;

  Memory allocate(size_t bytes) override {
    allocated_ += bytes;
    return ForwardingBackend::allocate(bytes);
  }

  size_t allocated() const { return allocated_; }

 private:
  size_t allocated_ = 0;
};

}  // namespace optbench::subject
