#include "lib/bench/statistics.h"

#include <algorithm>
#include <cmath>

namespace optbench::bench {

Spread spread_of(std::vector<double> samples) {
  std::sort(samples.begin(), samples.end());
  const auto quantile = [&](double share) {
    const double place = share * static_cast<double>(samples.size() - 1);
    return std::lerp(samples.at(static_cast<size_t>(place)),
                     samples.at(static_cast<size_t>(std::ceil(place))), place - std::floor(place));
  };
  return {quantile(0.5), quantile(0.25), quantile(0.75)};
}

}  // namespace optbench::bench
