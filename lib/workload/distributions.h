// Random values from basic IEEE operations alone, so that every machine gets the same bits.
#pragma once

#include <cstdint>
#include <span>

#include "lib/reference/random.h"

namespace optbench::workload {

// Standard normal, by Box-Muller; `first` is the index of values[0].
void fill_normal(const reference::RandomStream& radius, const reference::RandomStream& angle,
                 int64_t first, float deviation, std::span<float> values);

// Adds such values to those that are there.
void add_normal(const reference::RandomStream& radius, const reference::RandomStream& angle,
                float deviation, std::span<float> values);

// Uniform in [0, limit); `first` is the index of values[0].
void fill_uniform(const reference::RandomStream& stream, int64_t first, float limit,
                  std::span<float> values);

// values[i] *= exp(exponents[i]), for exponents within +-80.
void multiply_by_exp(std::span<const float> exponents, std::span<float> values);

}  // namespace optbench::workload
