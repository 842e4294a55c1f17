#include "lib/bench/calibration.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <bit>
#include <chrono>

#include "lib/core/host/vectorised.h"

namespace optbench::bench {
namespace {

using CalibrationTile = std::array<float, 2048>;
constexpr int64_t kPassesPerTask = 32;

// Its values stay between 1 and 2.
OPTBENCH_VECTORISED void stir(CalibrationTile& values) {
  for (float& value : values) {
    const float square = (value * 0.9F + 0.1F) * (value * 0.8F + 0.3F);
    const auto bits = std::bit_cast<uint32_t>(square * 0.7F + value * 0.2F);
    value = std::bit_cast<float>(((bits + 0x7FFF + ((bits >> 16) & 1)) & 0x7FFFFF) | 0x3F800000);
  }
}

}  // namespace

double arithmetic_seconds(int64_t elements, ThreadPool& pool) {
  const int64_t work =
      std::clamp<int64_t>(elements, int64_t{pool.threads()} << 22, int64_t{pool.threads()} << 26);
  const auto tasks = static_cast<size_t>(work / (kPassesPerTask * std::ssize(CalibrationTile())));
  std::atomic<int64_t> nanoseconds = 0;
  // Each task times itself, since waking the threads takes as uncertain a time as the whole loop.
  pool.for_each(tasks, [&](size_t task, size_t /*thread*/) {
    const auto start = std::chrono::steady_clock::now();
    alignas(64) CalibrationTile values;
    values.fill(1 + static_cast<float>(task % 8) / 8);
    for (int64_t pass = 0; pass < kPassesPerTask; ++pass) stir(values);
    [[maybe_unused]] const volatile float kept = values[task % values.size()];
    nanoseconds += std::chrono::nanoseconds(std::chrono::steady_clock::now() - start).count();
  });
  return 1e-9 * static_cast<double>(nanoseconds) / pool.threads();
}

}  // namespace optbench::bench
