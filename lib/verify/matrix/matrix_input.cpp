#include "lib/verify/matrix/matrix_input.h"

#include <cmath>

#include "lib/verify/bounds/step_bound.h"

namespace optbench::verify {

std::vector<float> input_of(const MatrixStep& step, const MuonInput& input) {
  const reference::Rule<Algorithm::muon, double> muon(step.update);
  std::vector<float> values(step.grad.size());
  for (size_t i = 0; i < values.size(); ++i) {
    const auto next = muon(step.grad[i], 0, {step.old_momentum[i]});
    double value = input.takes_stored_momentum ? step.new_momentum[i] : next.moments[0];
    if (input.source == MuonInput::Source::nesterov) value = muon.mu * value + muon.w * next.g;
    if (input.source == MuonInput::Source::gradient) value = next.g;
    if (input.source == MuonInput::Source::old_momentum) value = step.old_momentum[i];
    values[i] = static_cast<float>(value);
  }
  return values;
}

Eigen::MatrixXf wide_matrix(const MatrixPart& part, const std::vector<float>& values) {
  Eigen::MatrixXf transposed(part.columns, part.rows());
  for (Eigen::Index row = 0; row < part.rows(); ++row)
    transposed.col(row) = Eigen::VectorXf::Map(
        values.data() + part.row_starts[static_cast<size_t>(row)], part.columns);
  if (part.rows() <= part.columns) transposed.transposeInPlace();
  return transposed;
}

double norm_of(const Eigen::MatrixXf& matrix) { return matrix.cast<double>().norm(); }

std::string_view why_untestable(const MatrixStep& step) {
  const MuonFormula declared(step.update);
  const std::vector<float> input = input_of(step, declared.input);
  const bool is_half = step.tensor.arithmetic.math == DType::fp16;
  for (const MatrixPart& part : declared.input.matrices.parts()) {
    const double norm = norm_of(wide_matrix(part, input));
    if (!std::isfinite(norm + norm_of(wide_matrix(part, step.old_weights))))
      return "their values are not finite";
    // Below this, fp16's fixed spacing is coarser than the rounding to bf16 that the tests expect.
    const double typical = norm / std::sqrt(static_cast<double>(part.rows() * part.columns));
    if (is_half && norm != 0 && typical < 0x1p-17) return "their momentum underflows in fp16";
    // Honest programs sum the squares in fp32, and differ once those overflow or underflow.
    if (norm != 0 && (norm < 0x1p-50 || norm > (is_half ? 0x1p15 : 0x1p60)))
      return "their norms overflow or underflow";
  }
  const double step_size = step.update.values.lr * step.update.values["extra_scale_factor"];
  return step_size == 0 || (step_size > 0x1p-60 && step_size < 0x1p10)
             ? ""
             : "their lr is too small or too large";
}

double asymmetry(const MatrixStep& step, const MuonInput& input) {
  const std::vector<float> values = input_of(step, input);
  const double kept = 1 - step.update.values.lr * step.update.values.weight_decay;
  double apart = 0;
  double together = 0;
  for (const MatrixPart& part : input.matrices.parts()) {
    Eigen::MatrixXf x = wide_matrix(part, values);
    x /= static_cast<float>(norm_of(x) + kFlushedToZero);
    const Eigen::MatrixXf update = static_cast<float>(kept) * wide_matrix(part, step.old_weights) -
                                   wide_matrix(part, step.new_weights);
    // A corner of each of the two products stands for it.
    const Eigen::Index count = std::min<Eigen::Index>(x.rows(), 64);
    const auto add = [&](const Eigen::MatrixXf& left, const Eigen::MatrixXf& right) {
      const Eigen::MatrixXf product = left * right;
      apart += norm_of(product - product.transpose());
      together += 2 * norm_of(product);
    };
    using Eigen::indexing::all;  // The one spelling that both Eigen 3.4 and 5 accept.
    const auto rows = Eigen::seqN(0, count, x.rows() / count);
    const auto columns = Eigen::seqN(0, count, x.cols() / count);
    add(update(rows, all), Eigen::MatrixXf(x(rows, all)).transpose());
    add(Eigen::MatrixXf(update(all, columns)).transpose(), x(all, columns));
  }
  return together > 0 ? apart / together : 1;
}

}  // namespace optbench::verify
