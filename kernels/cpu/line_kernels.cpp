#include "kernels/cpu/line_kernels.h"

#include "kernels/line_sums.h"

// foreach_target.h must precede highway.h.
// clang-format off
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/line_kernels.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>
// clang-format on

HWY_BEFORE_NAMESPACE();
namespace optbench::kernels::cpu::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

#if HWY_HAVE_FLOAT64

// Adds the squares of whole vectors to `sum`, and gives how many values that took.
template <bool kHasColumns>
HWY_INLINE int64_t add_vectors(const float* values, int64_t count, double* columns, double& sum) {
  const hn::ScalableTag<double> wide;
  const hn::Rebind<float, decltype(wide)> narrow;
  const auto lanes = static_cast<int64_t>(hn::Lanes(wide));
  // Four sums hide the latency of an addition.
  auto first = hn::Zero(wide);
  auto second = first;
  auto third = first;
  auto fourth = first;
  int64_t at = 0;
  const auto add = [&](auto& part, int64_t from) HWY_ATTR {
    const auto value = hn::PromoteTo(wide, hn::LoadU(narrow, values + from));
    part = hn::MulAdd(value, value, part);
    if constexpr (kHasColumns)
      hn::StoreU(hn::MulAdd(value, value, hn::LoadU(wide, columns + from)), wide, columns + from);
  };
  for (; at + 4 * lanes <= count; at += 4 * lanes) {
    add(first, at);
    add(second, at + lanes);
    add(third, at + 2 * lanes);
    add(fourth, at + 3 * lanes);
  }
  sum = hn::GetLane(hn::SumOfLanes(wide, hn::Add(hn::Add(first, second), hn::Add(third, fourth))));
  return at;
}

#endif

double add_line_squares(const float* values, int64_t count, double* columns) {
  double sum = 0;
  int64_t at = 0;
#if HWY_HAVE_FLOAT64
  at = columns == nullptr ? add_vectors<false>(values, count, columns, sum)
                          : add_vectors<true>(values, count, columns, sum);
#endif
  for (; at < count; ++at) {
    const double square = double{values[at]} * values[at];
    sum += square;
    if (columns != nullptr) columns[at] += square;
  }
  return sum;
}

void divide_line(const float* values, int64_t count, float scale, float row_root,
                 const float* column_roots, float least, float* quotients) {
  const hn::ScalableTag<float> tag;
  const auto lanes = static_cast<int64_t>(hn::Lanes(tag));
  const auto floor = hn::Set(tag, least);
  int64_t at = 0;
  for (; at + lanes <= count; at += lanes) {
    const auto root = hn::Mul(hn::Set(tag, row_root), hn::LoadU(tag, column_roots + at));
    const auto scaled = hn::Mul(hn::LoadU(tag, values + at), hn::Set(tag, scale));
    hn::StoreU(hn::Div(scaled, hn::IfThenElse(hn::Lt(root, floor), floor, root)), tag,
               quotients + at);
  }
  for (; at < count; ++at)
    quotients[at] = quotient_of(values[at], scale, row_root, column_roots[at], least);
}

}  // namespace
}  // namespace optbench::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace optbench::kernels::cpu {

HWY_EXPORT(add_line_squares);
HWY_EXPORT(divide_line);

LineKernels line_kernels_at(size_t index) {
  return {HWY_DISPATCH_TABLE(add_line_squares)[index], HWY_DISPATCH_TABLE(divide_line)[index]};
}

}  // namespace optbench::kernels::cpu
#endif
