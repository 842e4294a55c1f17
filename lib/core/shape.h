#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace optbench {

// Row-major. The empty shape is a scalar.
using Shape = std::vector<int64_t>;

// This limit leaves room to multiply an element count by any element size without overflow.
inline constexpr int64_t kMaxElements = int64_t{1} << 48;
inline constexpr size_t kMaxDimensions = 16;

// Throws InputError for a negative extent, or more than kMaxElements.
int64_t element_count(const Shape& shape);

// Formats a shape as "3x4".
std::string to_text(const Shape& shape);

inline int64_t ceil_div(int64_t count, int64_t unit) { return (count + unit - 1) / unit; }

}  // namespace optbench
