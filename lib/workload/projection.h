#pragma once

#include <Eigen/Core>
#include <array>
#include <optional>

#include "lib/reference/fp8.h"

namespace optbench::workload {

using Matrix = Eigen::Matrix<float, Eigen::Dynamic, Eigen::Dynamic, Eigen::RowMajor>;

// y = x W', with its two gradients. Each of the six operands is quantised on its own, along the
// dimension that its product sums over.
class Projection {
 public:
  explicit Projection(const Fp8Recipe& recipe) : recipe_(recipe) {}

  Matrix forward(const Matrix& x, const Matrix& weight) {
    return quantised(0, reference::Operand::activation, x) *
           quantised(1, reference::Operand::weight, weight).transpose();
  }

  Matrix input_gradient(const Matrix& dy, const Matrix& weight) {
    return quantised(2, reference::Operand::gradient, dy) *
           quantised(3, reference::Operand::weight, weight.transpose()).transpose();
  }

  Matrix weight_gradient(const Matrix& dy, const Matrix& x) {
    return quantised(4, reference::Operand::gradient, dy.transpose()) *
           quantised(5, reference::Operand::activation, x.transpose()).transpose();
  }

 private:
  Matrix quantised(size_t which, reference::Operand operand, Matrix values) {
    if (recipe_.scaling == Fp8Scaling::none) return values;
    std::optional<reference::Fp8Quantiser>& quantiser = quantisers_.at(which);
    if (!quantiser) quantiser.emplace(recipe_, operand, BlockShape{values.rows(), values.cols()});
    quantiser->cast({values.data(), static_cast<size_t>(values.size())});
    return values;
  }

  Fp8Recipe recipe_;
  std::array<std::optional<reference::Fp8Quantiser>, 6> quantisers_;
};

}  // namespace optbench::workload
