#pragma once

#include <Eigen/Core>
#include <vector>

#include "lib/verify/matrix/band.h"

namespace optbench::verify {

inline constexpr double kBf16Roundoff = 0x1p-8;

// A matrix M, as seen from each pair of singular vectors u and v.
struct Projection {
  Eigen::ArrayXd along;  // u' M v
  Eigen::MatrixXf
      across;  // in each column: M' u and then M v, both without the part that `along` has
  // For each two pairs i and j: half of u_i' M v_j - u_j' M v_i, by which M turns one toward the
  // other.
  Eigen::MatrixXf turns;

  // Of `across`, for each pair.
  Eigen::ArrayXd dot(const Projection& other) const;
  // The sum of the squares of `turns`, for each pair.
  Eigen::ArrayXd squared_turns() const;
  // That of M - factor N, where `other` is that of N.
  Projection minus(double factor, const Projection& other) const;
};

// The singular values of a wide matrix that stand clear of its rounding to bf16, and their vectors.
class SingularDirections {
 public:
  // The matrix has a norm of 1.
  explicit SingularDirections(const Eigen::MatrixXf& unit);

  Projection project(const Eigen::MatrixXf& matrix) const;
  // The matrix that has these singular values in the place of its own.
  Eigen::MatrixXf with(const Eigen::ArrayXd& others) const;

  std::vector<SingularValue> values;
  double spread;  // what rounding the matrix to bf16 may add to any singular value

 private:
  Eigen::MatrixXf left_;
  Eigen::MatrixXf right_;
};

}  // namespace optbench::verify
