// Muon's stages: between its kernel's two passes, each matrix of a tensor is orthogonalised and
// scaled. Matrices go one after another, so the scratch memory is that of the largest.
#pragma once

#include "lib/optim/staged_rule.h"

namespace optbench::optim {

inline constexpr const char* kMatrixGather = "the matrix all-gather";
inline constexpr const char* kGramSum = "the sum of Gram matrices";

// The blocks of a split tensor's matrices that one tp rank holds, as a layout of its shard. Throws
// InputError unless tp cuts each matrix into equal blocks, as all modes but `duplicated` need.
MatrixLayout matrices_of_shard(const TensorShare& share);

void add_muon_cost(std::span<const TensorShare> shares, const Options& options, StagedCost& cost);
std::unique_ptr<StagedRule> make_muon(backend::Backend& backend,
                                      std::span<const TensorShare> shares, const Options& options);

// The multiplications of one iteration over all of a tensor's matrices.
double iteration_work(const MatrixLayout& matrices);

}  // namespace optbench::optim
