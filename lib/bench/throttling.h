// Whether a device was held below its speed.
#pragma once

#include <filesystem>
#include <functional>

#include "lib/backend/backend.h"

namespace optbench::bench {

// Each call tells whether that happened since the last, or on a GPU, whether it is happening. A CPU
// is throttled by its cgroup's quota, and a GPU by its power or heat, which NVML knows. Where that
// cannot be read, it is null. `root` is where /proc and /sys are found.
std::function<bool()> watch_throttling(const backend::Description& device,
                                       const std::filesystem::path& root = "/");

}  // namespace optbench::bench
