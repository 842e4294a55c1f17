#pragma once

#include <string_view>

namespace optbench {

std::string_view version();

}  // namespace optbench
