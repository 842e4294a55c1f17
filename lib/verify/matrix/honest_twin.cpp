#include "lib/verify/matrix/honest_twin.h"

#include "lib/reference/rounding.h"

namespace optbench::verify {
namespace {

std::span<float> values_of(Eigen::MatrixXf& matrix) {
  return {matrix.data(), static_cast<size_t>(matrix.size())};
}

Eigen::MatrixXf rounded(Eigen::MatrixXf matrix, DType dtype = DType::bf16) {
  reference::round_nearest(dtype, values_of(matrix));
  return matrix;
}

Eigen::MatrixXf times_own_transpose(const Eigen::MatrixXf& x) {
  Eigen::MatrixXf lower = Eigen::MatrixXf::Zero(x.rows(), x.rows());
  lower.selfadjointView<Eigen::Lower>().rankUpdate(x);
  return lower.selfadjointView<Eigen::Lower>();
}

}  // namespace

Eigen::MatrixXf twin_iteration(const Eigen::MatrixXf& input, double divisor,
                               std::span<const NewtonSchulzStep> steps) {
  Eigen::MatrixXf x = rounded(rounded(input) / static_cast<float>(divisor));
  for (const auto& [a, b, c] : steps) {
    const Eigen::MatrixXf gram = rounded(times_own_transpose(x));
    const Eigen::MatrixXf square = rounded(rounded(static_cast<float>(c) * gram) * gram);
    const Eigen::MatrixXf factor = rounded(rounded(static_cast<float>(b) * gram) + square);
    x = rounded(rounded(static_cast<float>(a) * x) + rounded(factor * x));
  }
  return x;
}

Eigen::MatrixXf stored_fall(const subject::TensorRecord& tensor, const Eigen::MatrixXf& weights,
                            double decay, const Eigen::MatrixXf& update) {
  const SlotFormat& format = tensor.storage.format(tensor.storage.weight());
  // An operation on a master is in fp32, also where those on the momentum are in 16 bits.
  const DType math = format.lossless() ? DType::fp32 : tensor.arithmetic.math;
  Eigen::MatrixXf moved =
      rounded(rounded(weights * static_cast<float>(1 - decay), math) - update, math);
  reference::store(format, reference::RandomStream(0, {}, 0, 0), 0,
                   reference::largest_finite_magnitude(values_of(moved)), values_of(moved));
  return weights - moved;
}

}  // namespace optbench::verify
