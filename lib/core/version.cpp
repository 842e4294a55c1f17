#include "lib/core/version.h"

namespace optbench {

std::string_view version() { return OPTBENCH_VERSION; }

}  // namespace optbench
