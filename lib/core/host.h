// What this process may use of the machine: the least of the hardware, its cgroup and its limits.
#pragma once

#include <cstdint>
#include <filesystem>
#include <string>

namespace optbench {

// `root` is where /proc and /sys are found.
int usable_cores(const std::filesystem::path& root = "/");
uint64_t available_memory(const std::filesystem::path& root = "/");
std::string processor_name();

}  // namespace optbench
