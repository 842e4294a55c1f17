#include "lib/bench/memory_gauge.h"

#include <malloc.h>

#include <algorithm>
#include <fstream>
#include <string>

namespace optbench::bench {
namespace {

uint64_t status_bytes(const std::string& key) {
  std::ifstream status("/proc/self/status");
  for (std::string line; std::getline(status, line);) {
    if (line.starts_with(key)) return 1024 * std::stoull(line.substr(key.size()));
  }
  return 0;
}

// The allocator would otherwise hand out pages that are counted already.
uint64_t resident_after_trim() {
  malloc_trim(0);
  return status_bytes("VmRSS:");
}

}  // namespace

MemoryGauge::MemoryGauge(const backend::Backend* backend)
    : backend_(backend),
      free_on_device_(backend == nullptr ? std::nullopt : backend->free_device_bytes()),
      resident_(resident_after_trim()) {}

uint64_t MemoryGauge::peak_during(const std::function<void()>& work) const {
  const auto rise = [](uint64_t from, uint64_t to) { return std::max(to, from + 1) - from; };
  if (free_on_device_) {
    work();
    return rise(backend_->free_device_bytes().value_or(0), *free_on_device_);
  }
  malloc_trim(0);
  // "5" resets the high-water mark.
  const bool is_reset = (std::ofstream("/proc/self/clear_refs") << '5' << std::flush).good();
  work();
  const uint64_t highest = status_bytes("VmHWM:");
  return is_reset && highest > 0 ? rise(resident_, highest) : 0;
}

}  // namespace optbench::bench
