#include "lib/backend/cpu_lines.h"

#include <algorithm>
#include <array>

#include "lib/core/shape.h"

namespace optbench::backend {
namespace {

// A stretch of a row stays in L1 between its decoding, its division and its sums.
constexpr int64_t kStretchLength = 2048;
// A band's column sums are added to the whole's under a lock, so a band must not be too low.
constexpr int64_t kLeastBandRows = 32;
constexpr int64_t kLeastBandLength = 1 << 16;

}  // namespace

void CpuLines::sum(const kernels::LineSums& work) {
  const std::lock_guard lock(scratch_mutex_);
  if (work.column_sums != nullptr) {
    std::fill_n(work.column_sums, work.matrices() * work.columns, 0.0);
    for (std::vector<double>& columns : columns_)
      columns.resize(std::max(columns.size(), static_cast<size_t>(work.columns)));
  }
  const int64_t band = std::max(kLeastBandRows, kLeastBandLength / work.columns);
  const int64_t rows = work.all_rows();
  pool_.for_each(static_cast<size_t>(ceil_div(rows, band)), [&](size_t task, size_t thread) {
    int64_t first = static_cast<int64_t>(task) * band;
    for (const int64_t last = std::min(rows, first + band); first < last;) {
      const int64_t end = std::min(last, (first / work.rows + 1) * work.rows);
      sum_band(work, first, end, thread);
      first = end;
    }
  });
}

void CpuLines::sum_band(const kernels::LineSums& work, int64_t first, int64_t end, size_t thread) {
  double* const whole =
      work.column_sums == nullptr ? nullptr : work.column_sums + first / work.rows * work.columns;
  const bool is_shared = whole != nullptr && end - first < work.rows;
  double* const columns = is_shared ? columns_[thread].data() : whole;
  if (is_shared) std::fill_n(columns, work.columns, 0.0);
  for (int64_t row = first; row < end; ++row) work.row_sums[row] = sum_row(work, row, columns);
  if (!is_shared) return;
  const std::lock_guard lock(sums_mutex_);
  for (int64_t column = 0; column < work.columns; ++column) whole[column] += columns[column];
}

double CpuLines::sum_row(const kernels::LineSums& work, int64_t row, double* columns) const {
  using kernels::Codec;
  const kernels::CodedValues& source = work.values;
  const kernels::LineDivision& by = work.division;
  const int64_t width = std::min(work.columns, work.length - row * work.columns);
  std::array<float, kStretchLength> decoded;
  double sum = 0;
  for (int64_t column = 0; column < width; column += kStretchLength) {
    const int64_t at = row * work.columns + column;
    const int64_t count = std::min(kStretchLength, width - column);
    const float* values = decoded.data();
    if (source.codec == Codec::fp32) {
      values = static_cast<const float*>(source.codes) + at;
    } else if (source.codec == Codec::bf16 || source.codec == Codec::fp16) {
      kernels_.widen(source.codec, static_cast<const uint16_t*>(source.codes) + at, count, 1,
                     decoded.data());
    } else {
      for (int64_t i = 0; i < count; ++i)
        decoded[static_cast<size_t>(i)] = value_at(source, at + i);
    }
    if (by.quotients != nullptr) {
      kernels_.lines.divide(values, count, by.scale, by.row_roots[row],
                            by.column_roots + row / work.rows * work.columns + column, by.least,
                            by.quotients + at);
      values = by.quotients + at;
    }
    sum +=
        kernels_.lines.add_squares(values, count, columns == nullptr ? nullptr : columns + column);
  }
  return sum;
}

}  // namespace optbench::backend
