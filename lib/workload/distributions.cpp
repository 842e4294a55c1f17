#include "lib/workload/distributions.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <numbers>

#include "lib/core/host/vectorised.h"

namespace optbench::workload {
namespace {

constexpr float kLn2 = std::numbers::ln2_v<float>;
constexpr size_t kTile = 512;

// In (0, 1), symmetric about a half.
float open_unit(uint32_t bits) {
  return (static_cast<float>(static_cast<int32_t>(bits >> 9)) + 0.5F) * 0x1p-23F;
}

// x = m * 2^e with m near 1, and ln x = e ln 2 + 2 atanh(y), where y = (m - 1) / (m + 1).
struct ReducedLogarithm {
  float of_power;
  float y;
};

ReducedLogarithm reduce_logarithm(float x) {
  constexpr auto kRootHalf = std::bit_cast<int32_t>(std::numbers::sqrt2_v<float> / 2);
  const int32_t exponent = (std::bit_cast<int32_t>(x) - kRootHalf) >> 23;
  const auto m = std::bit_cast<float>(std::bit_cast<int32_t>(x) - exponent * (1 << 23));
  return {static_cast<float>(exponent) * kLn2, (m - 1) / (m + 1)};
}

float twice_atanh(float y) {
  const float y2 = y * y;
  return y * (2 + y2 * (2.0F / 3 + y2 * (2.0F / 5 + y2 * (2.0F / 7))));
}

// For |x| <= pi / 2.
float sine(float x) {
  const float x2 = x * x;
  return x *
         (1 + x2 * (-1.0F / 6 + x2 * (1.0F / 120 + x2 * (-1.0F / 5040 + x2 * (1.0F / 362880)))));
}

float exponential(float x) {
  constexpr float kRounder = 0x1.8p23F;
  const float twos = (x * std::numbers::log2e_v<float> + kRounder) - kRounder;
  const float r = x - twos * kLn2;
  const float series =
      1 + r * (1 + r * (0.5F + r * (1.0F / 6 + r * (1.0F / 24 + r * (1.0F / 120)))));
  return series * std::bit_cast<float>((static_cast<int32_t>(twos) + 127) << 23);
}

// For at most kTile values. One loop would wait on its division, series and root in turn.
OPTBENCH_VECTORISED void box_muller(const uint32_t* radius, const uint32_t* angle, float deviation,
                                    bool adds, std::span<float> values) {
  alignas(64) std::array<float, kTile> of_power;
  alignas(64) std::array<float, kTile> y;
  alignas(64) std::array<float, kTile> squared_radius;
  alignas(64) std::array<float, kTile> radians;
  for (size_t i = 0; i < values.size(); ++i) {
    const ReducedLogarithm reduced = reduce_logarithm(open_unit(radius[i]));
    of_power[i] = reduced.of_power;
    y[i] = reduced.y;
  }
  for (size_t i = 0; i < values.size(); ++i) {
    squared_radius[i] = -2 * (of_power[i] + twice_atanh(y[i]));
    radians[i] = (open_unit(angle[i]) - 0.5F) * std::numbers::pi_v<float>;
  }
  for (size_t i = 0; i < values.size(); ++i) {
    const float normal = deviation * std::sqrt(squared_radius[i]) * sine(radians[i]);
    values[i] = adds ? normal + values[i] : normal;
  }
}

void make_normal(const reference::RandomStream& radius, const reference::RandomStream& angle,
                 int64_t first, float deviation, bool adds, std::span<float> values) {
  alignas(64) std::array<uint32_t, kTile> radius_bits{};
  alignas(64) std::array<uint32_t, kTile> angle_bits{};
  for (size_t done = 0; done < values.size(); done += kTile) {
    const size_t count = std::min(kTile, values.size() - done);
    radius.fill(first + static_cast<int64_t>(done), std::span(radius_bits).first(count));
    angle.fill(first + static_cast<int64_t>(done), std::span(angle_bits).first(count));
    box_muller(radius_bits.data(), angle_bits.data(), deviation, adds, values.subspan(done, count));
  }
}

OPTBENCH_VECTORISED void scale_to_unit(const uint32_t* bits, float limit, std::span<float> values) {
  for (size_t i = 0; i < values.size(); ++i) {
    values[i] = static_cast<float>(static_cast<int32_t>(bits[i] >> 8)) * 0x1p-24F * limit;
  }
}

OPTBENCH_VECTORISED void multiply_all_by_exp(const float* exponents, std::span<float> values) {
  for (size_t i = 0; i < values.size(); ++i) values[i] *= exponential(exponents[i]);
}

}  // namespace

void fill_normal(const reference::RandomStream& radius, const reference::RandomStream& angle,
                 int64_t first, float deviation, std::span<float> values) {
  make_normal(radius, angle, first, deviation, false, values);
}

void add_normal(const reference::RandomStream& radius, const reference::RandomStream& angle,
                float deviation, std::span<float> values) {
  make_normal(radius, angle, 0, deviation, true, values);
}

void fill_uniform(const reference::RandomStream& stream, int64_t first, float limit,
                  std::span<float> values) {
  std::array<uint32_t, kTile> bits{};
  for (size_t done = 0; done < values.size(); done += kTile) {
    const size_t count = std::min(kTile, values.size() - done);
    stream.fill(first + static_cast<int64_t>(done), std::span(bits).first(count));
    scale_to_unit(bits.data(), limit, values.subspan(done, count));
  }
}

void multiply_by_exp(std::span<const float> exponents, std::span<float> values) {
  multiply_all_by_exp(exponents.data(), values);
}

}  // namespace optbench::workload
