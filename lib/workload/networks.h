// Two small networks that are really trained: their gradients come from the current weights.
#pragma once

#include <memory>
#include <string>

#include "lib/comm/communicator.h"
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

struct NetworkOptions {
  // How the operands of the projections' matrix products are quantised. The products are in fp32.
  Fp8Recipe recipe = {};
  uint64_t seed = 0;
  Batching batching = {};
  // mlp takes its vocabulary and inner width in eight fixed chunks, whichever ranks hold them. Its
  // sums over tp then have one order under every layout.
  bool is_chunked = false;
  bool sequence_parallel = false;

  // A rank computes only its own chunks, from its shards of the weights, and its own microbatches.
  comm::Communicator* tp = nullptr;
  std::optional<std::pair<int, int>> microbatches = std::nullopt;
};

// The network can fill gradients only for the iteration that it last prepared.
std::unique_ptr<GradientSource> make_network(const std::string& model,
                                             const NetworkOptions& options);

}  // namespace optbench::workload
