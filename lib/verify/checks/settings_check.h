#pragma once

#include <memory>

#include "lib/verify/check.h"

namespace optbench::verify {

inline constexpr const char* kSettingsCheck = "settings";

// `settings`: a driven optimizer's groups hold the settings that it was given, after it is made,
// after a load and after each step. It is left out for a subject that keeps no settings of its own.
std::unique_ptr<Check> make_settings_check(const subject::StepSource& source);

}  // namespace optbench::verify
