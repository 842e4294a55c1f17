// The matrices that a step orthogonalises, and what can be seen of them with no decomposition.
#pragma once

#include <Eigen/Core>
#include <string_view>

#include "lib/verify/matrix/formula.h"
#include "lib/verify/matrix/matrix_step.h"

namespace optbench::verify {

// What is orthogonalised, for each element of the tensor.
std::vector<float> input_of(const MatrixStep& step, const MuonInput& input);

// A part of a flattened tensor, transposed if it has more rows than columns.
Eigen::MatrixXf wide_matrix(const MatrixPart& part, const std::vector<float>& values);

double norm_of(const Eigen::MatrixXf& matrix);

// Why no test can be made of the step; empty if one can.
std::string_view why_untestable(const MatrixStep& step);

// How far O X' is from symmetric, for the update O and the input X, from 0 to 1. It needs no
// decomposition, so it serves to rank inputs, but it decides nothing.
double asymmetry(const MatrixStep& step, const MuonInput& input);

}  // namespace optbench::verify
