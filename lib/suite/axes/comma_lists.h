// Tells a list from a number that was written with a decimal comma or a thousands separator.
// comma_lists.cpp has the rules. A comma that is followed by a space always separates values.
#pragma once

#include <string>

#include "lib/suite/axes/axis.h"

namespace optbench::suite {

// Throws InputError, with both ways to write it, where `text` could as well be one number.
void require_plain_list(const Axis& axis, const std::string& text);

// The same, for a flag that takes steps and ranges of steps.
void require_plain_step_list(const std::string& flag, const std::string& text);

// A value as a command must give it: with a space after each comma, if it would else be refused.
std::string as_plain_list(const Axis& axis, const std::string& value);

}  // namespace optbench::suite
