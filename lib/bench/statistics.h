#pragma once

#include <vector>

namespace optbench::bench {

struct Spread {
  double median = 0;
  double lower = 0;  // the quartiles
  double upper = 0;

  // Half the distance between the quartiles, as a share of the median.
  double relative() const { return median > 0 ? (upper - lower) / (2 * median) : 0; }
};

// Quantiles are interpolated between samples. There must be at least one.
Spread spread_of(std::vector<double> samples);

}  // namespace optbench::bench
