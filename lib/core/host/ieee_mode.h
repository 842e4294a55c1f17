#pragma once

#include <cfenv>

namespace optbench {

// Rounds to nearest and keeps subnormals while it lives. Loading one library built with fast math
// is enough to turn that off for a whole process.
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
