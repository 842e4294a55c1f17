#include "lib/verify/diff/pair_sums.h"

#include "lib/verify/mismatches.h"

namespace optbench::verify {

PairSums& PairSums::operator+=(const PairSums& other) {
  count += other.count;
  first += other.first;
  second += other.second;
  product += other.product;
  apart += other.apart;
  return *this;
}

PairSums PairSums::scaled_to(double length) const {
  const double weight = count > 0 ? length / count : 0;
  return {weight * count, weight * first, weight * second, weight * product, weight * apart};
}

double PairSums::distance_at(double k) const {
  if (k == 1) return std::sqrt(apart);
  // Cancellation may leave the square a little below zero. A NaN stays one.
  const double square = second - 2 * k * product + k * k * first;
  return square < 0 ? 0 : std::sqrt(square);
}

PairSums sum_pair(const ShardPair& shards, subject::TraceArray array, ThreadPool& pool,
                  const std::array<double, 2>& scales) {
  const std::vector<subject::Overlap> parts = overlaps_in_parts(
      shards.first.extent(shards.in_first), shards.second.extent(shards.in_second));
  std::vector<PairSums> sums(parts.size());
  pool.for_each(parts.size(), [&](size_t index, size_t /*thread*/) {
    std::vector<float> a(static_cast<size_t>(parts[index].length));
    std::vector<float> b(a.size());
    shards.first.read(shards.in_first, array, parts[index].first, a);
    shards.second.read(shards.in_second, array, parts[index].second, b);
    PairSums own;
    for (size_t i = 0; i < a.size(); ++i) {
      if (!std::isfinite(a[i]) && same_bits(a[i], b[i])) continue;
      const double x = a[i] * scales[0];
      const double y = b[i] * scales[1];
      own += {1, x * x, y * y, x * y, (y - x) * (y - x)};
    }
    sums[index] = own;
  });
  PairSums all;
  for (const PairSums& part : sums) all += part;
  return all;
}

}  // namespace optbench::verify
