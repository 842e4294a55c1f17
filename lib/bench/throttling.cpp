#include "lib/bench/throttling.h"

#include <dlfcn.h>

#include <utility>

#include "lib/core/host/host.h"

namespace optbench::bench {
namespace {

// NVML's bits for the power cap, a hardware slowdown, the two thermal limits and the power brake.
// The others say that the GPU is idle, or that its clocks were set on purpose.
constexpr unsigned long long kSlowdowns = 0x4 | 0x8 | 0x20 | 0x40 | 0x80;

std::function<bool()> watch_gpu(std::string uuid) {
  void* const nvml = dlopen("libnvidia-ml.so.1", RTLD_NOW | RTLD_LOCAL);
  if (nvml == nullptr || uuid.size() != 32) return nullptr;
  const auto start = reinterpret_cast<int (*)()>(dlsym(nvml, "nvmlInit_v2"));
  const auto find =
      reinterpret_cast<int (*)(const char*, void**)>(dlsym(nvml, "nvmlDeviceGetHandleByUUID"));
  const auto reasons_of = reinterpret_cast<int (*)(void*, unsigned long long*)>(
      dlsym(nvml, "nvmlDeviceGetCurrentClocksThrottleReasons"));
  for (const size_t place : {20, 16, 12, 8}) uuid.insert(place, "-");
  void* device = nullptr;
  unsigned long long first = 0;
  if (start == nullptr || find == nullptr || reasons_of == nullptr || start() != 0 ||
      find(("GPU-" + uuid).c_str(), &device) != 0 || reasons_of(device, &first) != 0)
    return nullptr;
  return [=] {
    unsigned long long reasons = 0;
    return reasons_of(device, &reasons) == 0 && (reasons & kSlowdowns) != 0;
  };
}

}  // namespace

std::function<bool()> watch_throttling(const backend::Description& device,
                                       const std::filesystem::path& root) {
  if (device.backend != "cpu") return watch_gpu(device.place);
  return [root, seen = throttled_periods(root)]() mutable {
    const uint64_t now = throttled_periods(root);
    return std::exchange(seen, now) != now;
  };
}

}  // namespace optbench::bench
