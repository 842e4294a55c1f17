// Finds the settings that were really in effect, by least squares.
#pragma once

#include <string>

#include "lib/verify/diagnosis/guess.h"

namespace optbench::verify {

// Each function words its best fit, if that explains every value of the specimens to within `limit`
// times its bound. Otherwise the text is empty.
std::string fit_step_count(const Specimens& specimens, double limit);
std::string fit_one_setting(const Specimens& specimens, double limit);
std::string fit_several_settings(const Specimens& specimens, double limit);

}  // namespace optbench::verify
