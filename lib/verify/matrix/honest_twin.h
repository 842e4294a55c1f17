// An honest Muon step with as many roundings as any implementation has. It is no reference, since
// two honest steps differ by up to their whole size. It shows how large rounding errors are for one
// particular matrix, in each of its directions.
#pragma once

#include <Eigen/Core>

#include "lib/verify/matrix/formula.h"
#include "lib/verify/matrix/matrix_step.h"

namespace optbench::verify {

// The iteration in bf16, with each product and sum rounded. `input` has no more rows than columns,
// and is first divided by `divisor`.
Eigen::MatrixXf twin_iteration(const Eigen::MatrixXf& input, double divisor,
                               std::span<const NewtonSchulzStep> steps);

// How much the weights fall, as the tensor's formats store them, in a step that takes `decay` times
// each weight and then `update` from them.
Eigen::MatrixXf stored_fall(const subject::TensorRecord& tensor, const Eigen::MatrixXf& weights,
                            double decay, const Eigen::MatrixXf& update);

}  // namespace optbench::verify
