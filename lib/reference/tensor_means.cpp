#include "lib/reference/tensor_means.h"

#include <numeric>

namespace optbench::reference {

Stack::Stack(const Shape& shape) {
  if (shape.size() < 2) return;
  rows = shape[shape.size() - 2];
  columns = shape.back();
  for (size_t axis = 0; axis + 2 < shape.size(); ++axis) count *= shape[axis];
}

std::vector<double> means_of_parts(std::span<const double> values, int64_t parts) {
  std::vector<double> means;
  for (int64_t part = 0; part < parts; ++part) {
    const int64_t length = std::ssize(values) / parts;
    const auto first = values.begin() + part * length;
    means.push_back(std::accumulate(first, first + length, 0.0) / static_cast<double>(length));
  }
  return means;
}

}  // namespace optbench::reference
