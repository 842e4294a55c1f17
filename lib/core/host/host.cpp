#include "lib/core/host/host.h"

#include <sched.h>
#include <sys/resource.h>
#include <sys/utsname.h>

#include <algorithm>
#include <fstream>
#include <map>
#include <optional>
#include <sstream>
#include <thread>
#include <vector>

#include "lib/core/text.h"

namespace optbench {
namespace {

namespace fs = std::filesystem;

constexpr uint64_t kKiB = 1024;

// The rest of the first line that starts with `label`.
std::string line_after(const fs::path& file, std::string_view label) {
  std::ifstream stream(file);
  for (std::string line; std::getline(stream, line);) {
    if (line.starts_with(label)) return line.substr(label.size());
  }
  return {};
}

// Empty if the file is missing, or says "max" or -1.
std::optional<uint64_t> number_in(const fs::path& file, std::string_view label = "",
                                  int field = 0) {
  std::istringstream stream(line_after(file, label));
  std::string word;
  for (int i = 0; i <= field; ++i) stream >> word;
  return parse_unsigned(word);
}

// The process's cgroup and its ancestors, in version 2 and under `controller` in version 1.
std::vector<fs::path> cgroup_folders(const fs::path& root, const std::string& controller) {
  std::vector<fs::path> folders;
  std::ifstream stream(root / "proc/self/cgroup");
  for (std::string line; std::getline(stream, line);) {
    const std::vector<std::string> fields = split(line, ':');
    if (fields.size() != 3) continue;
    const std::vector<std::string> names = split(fields[1], ',');
    const bool unified = fields[1].empty();
    if (!unified && std::find(names.begin(), names.end(), controller) == names.end()) continue;
    folders.push_back(root / "sys/fs/cgroup" / (unified ? "" : controller));
    for (const fs::path& part : fs::path(fields[2]).relative_path()) {
      folders.push_back(folders.back() / part);
    }
  }
  return folders;
}

}  // namespace

int usable_cores(const fs::path& root) {
  cpu_set_t allowed;
  uint64_t cores = sched_getaffinity(0, sizeof allowed, &allowed) == 0
                       ? static_cast<uint64_t>(CPU_COUNT(&allowed))
                       : std::thread::hardware_concurrency();
  const auto apply = [&](std::optional<uint64_t> quota, std::optional<uint64_t> period) {
    if (quota && period.value_or(0) > 0) cores = std::min(cores, (*quota + *period - 1) / *period);
  };
  for (const fs::path& folder : cgroup_folders(root, "cpu")) {
    apply(number_in(folder / "cpu.max"), number_in(folder / "cpu.max", "", 1));
    apply(number_in(folder / "cpu.cfs_quota_us"), number_in(folder / "cpu.cfs_period_us"));
  }
  return std::max(1, static_cast<int>(cores));
}

uint64_t process_bytes(const std::string& label, const fs::path& root) {
  return number_in(root / "proc/self/status", label).value_or(0) * kKiB;
}

uint64_t available_memory(const fs::path& root) {
  uint64_t bytes =
      number_in(root / "proc/meminfo", "MemAvailable:").value_or(UINT64_MAX / kKiB) * kKiB;
  // Page cache gives way, so only anonymous memory counts as used.
  const auto apply = [&](std::optional<uint64_t> limit, std::optional<uint64_t> used) {
    if (limit) bytes = std::min(bytes, *limit - std::min(*limit, used.value_or(0)));
  };
  for (const fs::path& folder : cgroup_folders(root, "memory")) {
    apply(number_in(folder / "memory.max"), number_in(folder / "memory.stat", "anon "));
    apply(number_in(folder / "memory.limit_in_bytes"),
          number_in(folder / "memory.stat", "total_rss "));
  }
  rlimit address_space{};
  if (getrlimit(RLIMIT_AS, &address_space) == 0 && address_space.rlim_cur != RLIM_INFINITY)
    apply(address_space.rlim_cur, process_bytes("VmSize:", root));
  return bytes;
}

uint64_t cache_bytes(const fs::path& root) {
  std::map<uint64_t, std::map<std::string, uint64_t>> levels;  // by who shares each cache
  std::error_code ignored;
  for (const fs::directory_entry& cpu :
       fs::directory_iterator(root / "sys/devices/system/cpu", ignored)) {
    for (const fs::directory_entry& cache : fs::directory_iterator(cpu.path() / "cache", ignored)) {
      const std::string size = line_after(cache.path() / "size", "");
      if (!size.ends_with('K')) continue;
      levels[number_in(cache.path() / "level").value_or(0)]
            [line_after(cache.path() / "shared_cpu_list", "")] =
                kKiB * parse_unsigned(size.substr(0, size.size() - 1)).value_or(0);
    }
  }
  uint64_t bytes = 0;
  if (levels.empty()) return bytes;
  for (const auto& entry : levels.rbegin()->second) bytes += entry.second;
  return bytes;
}

uint64_t throttled_periods(const fs::path& root) {
  uint64_t count = 0;
  for (const fs::path& folder : cgroup_folders(root, "cpu"))
    count += number_in(folder / "cpu.stat", "nr_throttled ").value_or(0);
  return count;
}

std::string processor_name() {
  const std::vector<std::string> fields = split(line_after("/proc/cpuinfo", "model name"), ':');
  if (fields.size() >= 2) return fields[1];
  utsname system{};
  return uname(&system) == 0 ? system.machine : "unknown";
}

}  // namespace optbench
