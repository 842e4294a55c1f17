#pragma once

#include <numeric>
#include <vector>

namespace optbench::test {

inline double dot(const std::vector<float>& a, const std::vector<float>& b) {
  return std::inner_product(a.begin(), a.end(), b.begin(), 0.0, std::plus(),
                            [](double x, double y) { return x * y; });
}

}  // namespace optbench::test
