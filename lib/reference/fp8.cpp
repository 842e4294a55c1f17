#include "lib/reference/fp8.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "lib/reference/rounding.h"

namespace optbench::reference {
namespace {

constexpr float kLargestFloat = std::numeric_limits<float>::max();

bool is_usable(float amax) { return amax > 0 && std::isfinite(amax); }

// The least power of two, from 2^-127 to 2^127, that is not below amax / range.
float mx_divisor(float amax, float range) {
  const double least = std::clamp<double>(amax * (1 / range), 0x1p-127, 0x1p127);
  return static_cast<float>(binade(least) == least ? least : 2 * binade(least));
}

}  // namespace

Fp8Quantiser::Fp8Quantiser(const Fp8Recipe& recipe, Operand operand, BlockShape matrix)
    : recipe_(recipe),
      e5m2_(recipe.hybrid && operand == Operand::gradient),
      range_(e5m2_ ? 57344 : 448),
      columns_(matrix.columns),
      block_(recipe.block(operand == Operand::weight)),
      maxima_(static_cast<size_t>(ceil_div(matrix.rows, block_.rows) *
                                  ceil_div(matrix.columns, block_.columns))) {}

// Calls visit(block, offset, length) for each run of elements in one row of one block.
template <class Visit>
void Fp8Quantiser::for_each_block(int64_t first, size_t count, Visit visit) const {
  for (size_t done = 0; done < count;) {
    const int64_t row = (first + static_cast<int64_t>(done)) / columns_;
    const int64_t column = (first + static_cast<int64_t>(done)) % columns_;
    const int64_t run_end = std::min(columns_, (column / block_.columns + 1) * block_.columns);
    const size_t length = std::min(count - done, static_cast<size_t>(run_end - column));
    visit(static_cast<size_t>(row / block_.rows * ceil_div(columns_, block_.columns) +
                              column / block_.columns),
          done, length);
    done += length;
  }
}

void Fp8Quantiser::measure(int64_t first, std::span<const float> values) {
  for_each_block(first, values.size(), [&](size_t block, size_t offset, size_t length) {
    float amax = maxima_[block];
    // std::max returns its first argument if the second is a NaN, so NaNs are ignored.
    for (const float value : values.subspan(offset, length))
      amax = std::max(amax, std::fabs(value));
    maxima_[block] = amax;
  });
}

float Fp8Quantiser::scale_for(float amax) const {
  if (recipe_.scaling == Fp8Scaling::delayed) return delayed_scale_;
  if (recipe_.scaling == Fp8Scaling::mxfp8) return 1 / mx_divisor(amax, range_);
  const float scale = is_usable(amax) ? std::min(range_ / amax, kLargestFloat) : 1;
  return recipe_.scaling == Fp8Scaling::blockwise ? static_cast<float>(binade(scale)) : scale;
}

void Fp8Quantiser::quantise(int64_t first, std::span<float> values) const {
  const auto multiply = [&](bool back) {
    for_each_block(first, values.size(), [&](size_t block, size_t offset, size_t length) {
      const float scale = scale_for(maxima_[block]);
      const float factor = back ? 1 / scale : scale;
      for (float& value : values.subspan(offset, length)) value *= factor;
    });
  };
  multiply(false);
  if (e5m2_) {
    round_to_e5m2(values);
  } else {
    round_nearest(DType::fp8, values);
  }
  multiply(true);
}

void Fp8Quantiser::remember(const Fp8Quantiser& earlier) {
  if (recipe_.scaling != Fp8Scaling::delayed || earlier.maxima_.empty()) return;
  history_.push_front(earlier.maxima_.front());
  history_.resize(std::min(history_.size(), static_cast<size_t>(recipe_.history_length)));
  const float amax =
      recipe_.most_recent ? history_.front() : *std::max_element(history_.begin(), history_.end());
  if (is_usable(amax))
    delayed_scale_ = std::min(std::ldexp(range_, -recipe_.margin) / amax, kLargestFloat);
}

void Fp8Quantiser::next_cast() {
  remember(*this);
  std::fill(maxima_.begin(), maxima_.end(), 0.0F);
}

void Fp8Quantiser::cast(std::span<float> values) {
  measure(0, values);
  quantise(0, values);
  next_cast();
}

}  // namespace optbench::reference
