#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <span>

namespace optbench::workload {

// Fills in all of a tensor's current weights.
using WeightReader = std::function<void(size_t tensor, std::span<float> weights)>;

// `iteration` counts from 1.
class GradientSource {
 public:
  virtual ~GradientSource() = default;

  // Called once before each iteration's fills. Gives the loss, if the workload has one.
  virtual std::optional<double> prepare(int64_t /*iteration*/, const WeightReader& /*read*/) {
    return std::nullopt;
  }
  // Any run of elements, any number of times, from any thread.
  virtual void fill(int64_t iteration, size_t tensor, int64_t first,
                    std::span<float> values) const = 0;
};

}  // namespace optbench::workload
