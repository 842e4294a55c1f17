#include "lib/reference/rounding.h"

#include <array>
#include <cmath>
#include <limits>
#include <vector>

#include "lib/core/host/vectorised.h"

namespace optbench::reference {
namespace {

// The values of a format, as multiples of a spacing that doubles with each binade.
class Grid {
 public:
  explicit Grid(DType dtype) : Grid(traits(dtype)) {}

  explicit Grid(const FormatSpec& format)
      : min_normal_(std::ldexp(1.0F, format.min_exponent)),
        relative_spacing_(std::ldexp(1.0F, -format.mantissa_bits)),
        max_(static_cast<float>(format.max)),
        overflow_(format.saturates ? max_ : std::numeric_limits<float>::infinity()) {}

  // Floats near 2^23 x spacing are one spacing apart, so adding that anchor rounds, ties to even.
  // A large value is rounded at 2^-32 of its size, where the anchor is finite. Infinity stays so.
  float nearest(float value) const {
    const bool is_large = std::fabs(value) > 0x1p64F;
    const float magnitude = std::fabs(value) * (is_large ? 0x1p-32F : 1);
    const auto power = std::bit_cast<float>(std::bit_cast<uint32_t>(magnitude) & 0x7F800000);
    const float anchor = std::clamp(power, min_normal_, 0x1p96F) * (relative_spacing_ * 0x1p23F);
    return finish(((magnitude + anchor) - anchor) * (is_large ? 0x1p32F : 1), value);
  }

  // Rounds away from zero if the dropped fraction of a spacing, plus `offset`, reaches 1.
  float truncated_after(float value, double offset) const {
    const double magnitude = magnitude_of(value);
    const double step = spacing(magnitude);
    return finish(std::floor(magnitude / step + offset) * step, value);
  }

 private:
  // Infinity becomes a finite number that overflows every format; a NaN stays a NaN.
  static double magnitude_of(float value) {
    const double magnitude = std::fabs(static_cast<double>(value));
    return magnitude > 0x1p200 ? 0x1p200 : magnitude;
  }

  double spacing(double magnitude) const {
    return std::max<double>(binade(magnitude), min_normal_) * relative_spacing_;
  }

  template <class Real>
  float finish(Real rounded, float sign) const {
    return std::copysign(static_cast<float>(rounded > max_ ? overflow_ : rounded), sign);
  }

  float min_normal_;
  float relative_spacing_;
  float max_;
  float overflow_;
};

OPTBENCH_VECTORISED void round_all(const Grid grid, std::span<float> values) {
  for (float& value : values) value = grid.nearest(value);
}

OPTBENCH_VECTORISED void round_all_into(const Grid grid, std::span<const float> values,
                                        float* rounded) {
  for (size_t i = 0; i < values.size(); ++i) rounded[i] = grid.nearest(values[i]);
}

OPTBENCH_VECTORISED void round_all_scaled(const Grid grid, float encode, float decode,
                                          std::span<float> values) {
  for (float& value : values) value = grid.nearest(value * encode) * decode;
}

OPTBENCH_VECTORISED void round_all_away(const Grid grid, std::span<float> values) {
  for (float& value : values) value = grid.truncated_after(value, 0.5);
}

// A draw has 16 bits, so this is unbiased for bf16 and for normal fp16 values. FP8 and fp16's
// subnormals drop more bits than that, which biases them toward zero by under 2^-16 of a spacing.
OPTBENCH_VECTORISED void round_all_by_draws(const Grid grid, const uint16_t* draws,
                                            std::span<float> values) {
  for (size_t i = 0; i < values.size(); ++i) {
    values[i] = grid.truncated_after(values[i], draws[i] * 0x1p-16);
  }
}

OPTBENCH_VECTORISED void multiply(float factor, std::span<float> values) {
  for (float& value : values) value *= factor;
}

// Compares bits, which order as magnitudes do, because the compiler can vectorise an integer max.
OPTBENCH_VECTORISED int32_t largest_finite_bits(std::span<const float> values) {
  int32_t largest = 0;
  for (const float value : values) {
    const float magnitude = std::fabs(value);
    const float finite = magnitude <= std::numeric_limits<float>::max() ? magnitude : 0;
    largest = std::max(largest, std::bit_cast<int32_t>(finite));
  }
  return largest;
}

// The parameter takes the value's nearest bf16, and the compensation the nearest to what is left.
// Their sum is exact in fp32, and is off by at most 2^-17 of the value, or 2^-134. optimi's bits
// differ: it rounds to bf16 after each of c += update, q += c and c += old q - q, for the parameter
// q and the compensation c, and it decays q alone.
OPTBENCH_VECTORISED void round_all_compensated(const Grid bf16, std::span<float> values) {
  for (float& value : values) {
    const float param = bf16.nearest(value);
    const float sum = param + bf16.nearest(value - param);
    value = std::fabs(param) <= std::numeric_limits<float>::max() ? sum : param;
  }
}

// As torchao has it: a search for the codes on either side, and a tie goes up. No code is a NaN, so
// a NaN becomes zero. All values take each step of the search together, which hides its latency.
void round_to_codes(const Codebook& book, float amax, std::span<float> block) {
  const std::vector<float>& codes = book.codes;
  const float scale = std::max(amax, static_cast<float>(book.least_scale));
  for (float& value : block) value = std::isnan(value) ? 0 : value / scale;
  const size_t last = codes.size() - 2;
  std::vector<size_t> below(block.size());
  for (size_t step = std::bit_floor(last); step > 0; step /= 2) {
    for (size_t i = 0; i < block.size(); ++i)
      below[i] += step * static_cast<size_t>(codes[std::min(below[i] + step, last)] <= block[i]);
  }
  for (size_t i = 0; i < block.size(); ++i) {
    const size_t low = std::min(below[i], last);
    const bool goes_up = block[i] - codes[low] >= (codes[low + 1] - codes[low]) / 2;
    block[i] = codes[low + static_cast<size_t>(goes_up)] * scale;
  }
}

void round_as(const SlotFormat& format, const RandomStream& stream, int64_t first,
              std::span<float> values) {
  if (format.rounding == Rounding::stochastic) {
    round_stochastic(format.dtype, stream, first, values);
  } else {
    round_nearest(format.dtype, values);
  }
}

}  // namespace

void round_nearest(DType dtype, std::span<float> values) {
  if (dtype == DType::kahan) return round_all_compensated(Grid(DType::bf16), values);
  if (dtype != DType::fp32) round_all(Grid(dtype), values);
}

void round_to_e5m2(std::span<float> values) {
  round_all(Grid({.name = "e5m2",
                  .mantissa_bits = 2,
                  .min_exponent = -14,
                  .max = 57344,
                  .saturates = true}),
            values);
}

void round_ties_away(DType dtype, std::span<float> values) { round_all_away(Grid(dtype), values); }

void round_stochastic(DType dtype, const RandomStream& stream, int64_t first,
                      std::span<float> values) {
  const Grid grid(dtype);
  std::array<uint16_t, 256> draws{};
  for (size_t done = 0; done < values.size(); done += draws.size()) {
    const size_t count = std::min(draws.size(), values.size() - done);
    stream.fill_draws(first + static_cast<int64_t>(done), std::span(draws).first(count));
    round_all_by_draws(grid, draws.data(), values.subspan(done, count));
  }
}

float largest_finite_magnitude(std::span<const float> values) {
  return std::bit_cast<float>(largest_finite_bits(values));
}

void store(const SlotFormat& format, const RandomStream& stream, int64_t first, float tensor_amax,
           std::span<float> values) {
  if (!format.scaled) {
    round_as(format, stream, first, values);
    return;
  }
  const Grid grid(format.dtype);
  const size_t length =
      format.block == kPerTensor ? values.size() : static_cast<size_t>(format.block);
  for (size_t begin = 0; begin < values.size(); begin += length) {
    const std::span<float> block = values.subspan(begin, std::min(length, values.size() - begin));
    const float amax = format.block == kPerTensor ? tensor_amax : largest_finite_magnitude(block);
    if (format.codebook) {
      round_to_codes(*format.codebook, amax, block);
      continue;
    }
    // This is Transformer Engine's scale, with two changes that keep NaNs from spreading. The floor
    // keeps the reciprocal finite for a block of zeros, and amax ignores infinities and NaNs.
    const float scale =
        std::max(amax / traits(format.dtype).scaled_max, std::numeric_limits<float>::min());
    const float reciprocal = 1 / scale;
    const float decode = format.dtype == DType::fp8 ? 1 / reciprocal : scale;
    if (format.rounding == Rounding::nearest) {
      round_all_scaled(grid, reciprocal, decode, block);
      continue;
    }
    multiply(reciprocal, block);
    round_stochastic(format.dtype, stream, first + static_cast<int64_t>(begin), block);
    multiply(decode, block);
  }
}

void cast_to_param(const Storage& storage, std::span<const float> master, std::span<float> param) {
  const DType dtype = storage.format(Slot::param).dtype;
  const bool is_remainder = storage.format(Slot::master).is_remainder();
  if (dtype != DType::fp32 && !is_remainder)
    return round_all_into(Grid(dtype), master, param.data());
  std::copy(master.begin(), master.end(), param.begin());
  if (is_remainder) round_ties_away(dtype, param);
}

}  // namespace optbench::reference
