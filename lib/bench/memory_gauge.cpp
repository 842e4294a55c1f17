#include "lib/bench/memory_gauge.h"

#include <malloc.h>

#include <algorithm>
#include <fstream>

#include "lib/core/host/host.h"

namespace optbench::bench {
namespace {

// The allocator would otherwise hand out pages that are counted already.
uint64_t resident_after_trim() {
  malloc_trim(0);
  return process_bytes("VmRSS:");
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
  const uint64_t highest = process_bytes("VmHWM:");
  return is_reset && highest > 0 ? rise(resident_, highest) : 0;
}

}  // namespace optbench::bench
