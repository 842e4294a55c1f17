// Adafactor's stages. For each tensor in turn it measures the norms of the weight and of the
// gradient's rows and columns, makes the directions, measures their norm, and updates the weight.
//
// The moments of rows and columns are short, so the host updates them. Every tp rank keeps those of
// the whole logical tensor, and only sums pass between ranks.
#pragma once

#include "lib/optim/staged_rule.h"

namespace optbench::optim {

void add_adafactor_cost(std::span<const TensorShare> shares, const Options& options,
                        StagedCost& cost);
std::unique_ptr<StagedRule> make_adafactor(backend::Backend& backend,
                                           std::span<const TensorShare> shares,
                                           const Options& options);

}  // namespace optbench::optim
