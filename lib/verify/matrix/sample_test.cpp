#include "lib/verify/matrix/sample_test.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "lib/verify/bounds/step_bound.h"
#include "lib/verify/matrix/band.h"
#include "lib/verify/matrix/formula.h"

namespace optbench::verify {
namespace {

// Part of a row may honestly go against its input, or have too small an input to move. So many rows
// all doing so may not.
constexpr size_t kRowsThatAgree = 6;
constexpr double kStandardErrorsOfAscent = 8;
// An update counts as missing only if its usual entry would be this many times what is allowed for
// the rounding of the largest weight.
constexpr double kPlainlyVisible = 128;

// Sums over adjacent elements of one row of one matrix. The update is the weights' fall, less the
// decay.
struct RowPart {
  double least_square = 0;  // of the update, after the weights' rounding is taken from each entry
  double product = 0;       // of the update and the input
  double product_square = 0;
  bool has_gradient = false;
};

struct Sample {
  std::vector<RowPart> rows;
  double rounding = 0;  // the largest of any weight
  double input_square = 0;
};

Sample sample_of(const reference::Update& update, const StepSlice& slice) {
  const Storage& storage = slice.tensor->storage;
  const reference::Rule<Algorithm::muon, double> muon(update);
  const SlotFormat& format = storage.format(storage.weight());
  const double least_normal = std::ldexp(1.0, traits(format.dtype).min_exponent);
  const std::span<const float> before = slice.before[storage.weight()];
  const std::span<const float> after = slice.after[storage.weight()];
  const int64_t width = update.matrices.columns / update.matrices.column_blocks;
  Sample sample;
  int64_t last_row = -1;
  for (size_t i = 0; i < before.size(); ++i) {
    const int64_t row = slice.tensor->logical(slice.range.begin + static_cast<int64_t>(i)) / width;
    if (std::exchange(last_row, row) != row) sample.rows.emplace_back();
    const auto next = muon(slice.grad[i], before[i], {slice.before[storage.first_moment()][i]});
    const double fall = next.p - after[i];
    const double rounding = 4 * unit_roundoff(format.dtype) *
                            (std::fabs(before[i]) + std::fabs(after[i]) + least_normal);
    const double least = std::copysign(std::max(std::fabs(fall) - rounding, 0.0), fall);
    RowPart& part = sample.rows.back();
    part.least_square += least * least;
    part.product += least * next.direction;
    part.product_square += std::pow(least * next.direction, 2);
    part.has_gradient = part.has_gradient || next.g != 0;
    sample.rounding = std::max(sample.rounding, rounding);
    sample.input_square += next.direction * next.direction;
  }
  return sample;
}

// No row of a matrix is longer than its largest singular value.
double longest_row(const std::vector<NewtonSchulzStep>& steps) {
  constexpr int kValuesTried = 64;
  double longest = 0;
  for (int index = 0; index < kValuesTried; ++index) {
    const double value = std::exp2(-0.125 * index);
    const Band band = band_of({value, 0.25, 0.25}, 1, value / 16, steps);
    longest = std::max({longest, band.high, -band.low});
  }
  return longest;
}

}  // namespace

std::string_view fault_in_sample(const StepHeader& header, const StepSlice& slice) {
  const Storage& storage = slice.tensor->storage;
  if (storage.format(storage.weight()).scaled || !storage.has(storage.first_moment())) return "";
  const reference::Update update = update_of(header, slice);
  const MuonFormula formula(update);
  const Sample sample = sample_of(update, slice);
  if (!std::isfinite(sample.input_square + sample.rounding)) return "";
  double largest_step = 0;
  double least_entry = kInfinity;
  for (const MatrixPart& part : update.matrices.parts()) {
    const double step = update.values.lr * formula.scale(part.rows(), part.columns);
    largest_step = std::max(largest_step, step);
    const auto longer_side = static_cast<double>(std::max(part.rows(), part.columns));
    least_entry = std::min(least_entry, step / std::sqrt(longer_side));
  }
  const double limit = 1.25 * largest_step * longest_row(formula.steps);
  RowPart all;
  size_t live = 0;
  size_t ascending = 0;
  for (const RowPart& row : sample.rows) {
    if (row.least_square > limit * limit)
      return "a row of the update is longer than any that the iteration can give";
    all = {all.least_square + row.least_square, all.product + row.product,
           all.product_square + row.product_square};
    live += row.has_gradient ? 1 : 0;
    ascending += row.has_gradient && row.product < 0 ? 1 : 0;
  }
  if (live < kRowsThatAgree) return "";
  if (ascending == live && all.product < -kStandardErrorsOfAscent * std::sqrt(all.product_square))
    return "the update is added to the weights, not subtracted";
  // An input that is lost to eps, or to the range of fp16, rightly gives no update.
  const bool has_input = std::sqrt(sample.input_square) > std::max(update.values.eps, 0x1p-20) &&
                         sample.input_square < 0x1p30;
  if (all.least_square == 0 && has_input && least_entry > kPlainlyVisible * sample.rounding)
    return "the momentum is updated, but only the decay reaches the weights";
  return "";
}

}  // namespace optbench::verify
