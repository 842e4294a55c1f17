// Two small networks that are really trained: their gradients come from the current weights.
#pragma once

#include <memory>
#include <string>

#include "lib/core/fp8_recipe.h"
#include "lib/workload/gradient_source.h"
#include "lib/workload/model.h"

namespace optbench::workload {

// One 100x100 layer of ones, whose loss is the sum of its outputs for a random batch.
Model linear_model();
// Predicts the next token of a random language from the current one: an embedding, a norm, up and
// down projections around a squared ReLU, a residual, a tied head and cross-entropy.
Model mlp_model();

bool has_network(const std::string& model);

// Under `recipe`, the operands of the projections' products are quantised, and multiplied in fp32.
// It fills gradients for the latest iteration only.
std::unique_ptr<GradientSource> make_network(const std::string& model, const Fp8Recipe& recipe,
                                             uint64_t seed);

}  // namespace optbench::workload
