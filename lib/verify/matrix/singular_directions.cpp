#include "lib/verify/matrix/singular_directions.h"

#include <Eigen/Eigenvalues>
#include <cmath>

namespace optbench::verify {

Eigen::ArrayXd Projection::dot(const Projection& other) const {
  return across.cwiseProduct(other.across).cast<double>().colwise().sum().transpose();
}

Eigen::ArrayXd Projection::squared_turns() const {
  return turns.cwiseProduct(turns).cast<double>().colwise().sum().transpose();
}

Projection Projection::minus(double factor, const Projection& other) const {
  const auto narrow = static_cast<float>(factor);
  return {along - factor * other.along, across - narrow * other.across,
          turns - narrow * other.turns};
}

SingularDirections::SingularDirections(const Eigen::MatrixXf& unit)
    : spread(0x1p-10 / std::sqrt(static_cast<double>(unit.rows()))) {
  const Eigen::MatrixXd wide = unit.cast<double>();
  Eigen::MatrixXd gram = Eigen::MatrixXd::Zero(unit.rows(), unit.rows());
  gram.selfadjointView<Eigen::Lower>().rankUpdate(wide);
  const Eigen::SelfAdjointEigenSolver<Eigen::MatrixXd> solver(gram);
  const double least = std::min(kBf16Roundoff, 16 * spread);
  const Eigen::Index count = (solver.eigenvalues().array() >= least * least).count();
  left_ = solver.eigenvectors().rightCols(count).cast<float>();
  right_ = Eigen::MatrixXf(unit.transpose()) * left_;
  right_.colwise().normalize();
  const auto concentration = [](const Eigen::MatrixXf& vectors, Eigen::Index column) {
    return concentration_of({vectors.col(column).data(), static_cast<size_t>(vectors.rows())});
  };
  for (Eigen::Index i = 0; i < count; ++i)
    values.push_back({std::sqrt(solver.eigenvalues().tail(count)[i]), concentration(left_, i),
                      concentration(right_, i)});
}

Projection SingularDirections::project(const Eigen::MatrixXf& matrix) const {
  const Eigen::MatrixXf from_left = Eigen::MatrixXf(matrix.transpose()) * left_;
  const Eigen::MatrixXf from_right = matrix * right_;
  const Eigen::MatrixXf between = Eigen::MatrixXf(left_.transpose()) * from_right;
  const Eigen::VectorXf along = between.diagonal();
  Projection projection{along.cast<double>(),
                        Eigen::MatrixXf(matrix.cols() + matrix.rows(), along.size()),
                        (between - between.transpose()) / 2};
  projection.across << from_left - right_ * along.asDiagonal(),
      from_right - left_ * along.asDiagonal();
  return projection;
}

Eigen::MatrixXf SingularDirections::with(const Eigen::ArrayXd& others) const {
  return Eigen::MatrixXf(left_ * others.cast<float>().matrix().asDiagonal()) *
         Eigen::MatrixXf(right_.transpose());
}

}  // namespace optbench::verify
