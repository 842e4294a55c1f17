// An optimizer under test.
#pragma once

#include <cstdint>
#include <span>
#include <string>

#include "lib/subject/step.h"

namespace optbench::subject {

struct SubjectDescription {
  std::string subject;
  std::string backend;
  std::string device;
  std::string isa;
};

// Values pass as fp32 that the tensor's dtype holds exactly. The functions that take a tensor are
// called from several threads, for ranges that do not overlap.
class Subject {
 public:
  virtual ~Subject() = default;

  virtual SubjectDescription describe() const = 0;
  virtual void write_weights(size_t tensor, int64_t begin, std::span<const float> values) = 0;
  // Called once, after all weights are written.
  virtual void start() = 0;
  virtual void write_gradient(size_t tensor, int64_t begin, std::span<const float> values) = 0;
  virtual StepReport step() = 0;
  // Decoded and unscaled.
  virtual void read_state(size_t tensor, Slot slot, int64_t begin,
                          std::span<float> values) const = 0;
};

}  // namespace optbench::subject
