// What this process may use of the machine: the least of the hardware, its cgroup and its limits.
#pragma once

#include <cstdint>
#include <filesystem>
#include <string>

namespace optbench {

// `root` is where /proc and /sys are found.
int usable_cores(const std::filesystem::path& root = "/");
uint64_t available_memory(const std::filesystem::path& root = "/");
// One of the sizes in /proc/self/status, by a label such as "VmRSS:"; 0 if it is not there.
uint64_t process_bytes(const std::string& label, const std::filesystem::path& root = "/");
// The size of the last-level caches of all processors together; 0 if it is not known.
uint64_t cache_bytes(const std::filesystem::path& root = "/");
// In how many scheduling periods this process's cgroups have been held back by their CPU quota.
uint64_t throttled_periods(const std::filesystem::path& root = "/");
std::string processor_name();

}  // namespace optbench
