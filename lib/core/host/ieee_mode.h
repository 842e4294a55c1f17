#pragma once

#include <cfenv>

namespace optbench {

// While an IeeeMode lives, its thread rounds to nearest and keeps subnormals. Loading one library
// that was built with fast math is enough to make a whole process flush them to zero.
class IeeeMode {
 public:
  IeeeMode() {
    std::fegetenv(&previous_);
    std::fesetenv(FE_DFL_ENV);
  }
  IeeeMode(const IeeeMode&) = delete;
  IeeeMode& operator=(const IeeeMode&) = delete;
  ~IeeeMode() { std::fesetenv(&previous_); }

 private:
  std::fenv_t previous_{};
};

}  // namespace optbench
