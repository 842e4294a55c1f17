// Whether a device was held below its speed.
#pragma once

#include <filesystem>
#include <functional>

#include "lib/backend/backend.h"

namespace optbench::bench {

// Gives a function that tells whether a CPU was throttled since its last call, or whether a GPU is
// throttled now. A CPU is throttled by its cgroup's quota, and a GPU by its power or heat, which
// NVML knows. The function is null where that cannot be read. `root` is where /proc and /sys are
// found.
std::function<bool()> watch_throttling(const backend::Description& device,
                                       const std::filesystem::path& root = "/");

}  // namespace optbench::bench
