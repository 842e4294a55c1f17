// A rule that reaches beyond the element steps in stages. It *measures* its tensors, *reduces* what
// it found over ranks, *transforms* that into a direction for each weight, and *updates* the
// weights.
//
// The engine supplies the first and the last stage as two elementwise passes of the rule's kernel,
// which store state in every format. An array of fp32 directions lies between them. The rule owns
// that array, and does all that is between the passes.
#pragma once

#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "lib/backend/backend.h"
#include "lib/comm/communicator.h"
#include "lib/optim/options.h"
#include "lib/optim/state_layout.h"

namespace optbench::optim {

// The ranks that hold the other shards of split tensors. Both members are null on one rank.
struct TpPeers {
  comm::Communicator* group = nullptr;  // it takes buffers in the back end's memory
  // Sums an array in the back end's memory over the group, in place.
  std::function<void(const char* what, void* data, DType dtype, int64_t length)> sum = nullptr;
};

// One rule's part of a step that is not skipped.
class StagedStep {
 public:
  struct Tensor {
    const ManagedTensor* managed;
    const TensorShare* share;
    const Hyperparameters* in_force;
    kernels::Coefficients coefficients;  // as the rule's kernel prepared them
    size_t first_pass;                   // in the plan of passes; the second pass follows it
    float* directions;
  };

  StagedStep(backend::StepPlan& passes, const TpPeers& tp, float scale)
      : peers(tp), grad_scale(scale), passes_(passes) {}

  // The first pass: updates the moments from the gradient, and writes what the kernel gives for a
  // weight into the directions. Like the second, it is queued, and may run once in a step.
  void advance(const Tensor& tensor, const kernels::Coefficients& c) const {
    passes_.update_one(tensor.first_pass, tensor.managed->parameter.grad, c, grad_scale);
  }
  // The second pass: updates the weights by the kernel with no moments, whose gradients are the
  // directions.
  void descend(const Tensor& tensor, kernels::Coefficients c) const {
    c.sign = 1;
    passes_.update_one(tensor.first_pass + 1, tensor.directions, c, 1);
  }

  std::vector<Tensor> tensors;  // those that have a gradient, in the same order on all tp ranks
  const TpPeers& peers;
  float grad_scale;

 private:
  backend::StepPlan& passes_;
};

class StagedRule {
 public:
  virtual ~StagedRule() = default;

  // Where the directions of a tensor's piece lie. Tensors may share the memory.
  virtual float* directions_of(const TensorShare& share) const = 0;
  // The first pass starts with all the tensor's moments, and the second with none. A rule may move
  // them.
  virtual void share_moments(const ManagedTensor& /*tensor*/, kernels::TensorWork& /*advance*/,
                             kernels::TensorWork& /*descend*/) const {}
  virtual void run(const StagedStep& step) = 0;
};

// What staged rules need on one rank, beside their state.
struct StagedCost {
  // One kind of collective over tp, on one matrix or tensor.
  struct Collective {
    const char* name;
    DType dtype;
    int64_t length;
    int64_t times = 1;    // in a step
    bool is_sum = false;  // by TpPeers::sum, and otherwise an all-gather
  };

  size_t scratch_bytes = 0;
  std::vector<Collective> collectives = {};
};

inline bool is_staged(const RuleSpec& rule) { return rule.reach != Reach::element; }

// The parameter must have its logical shape. Throws InputError, naming it, if its matrices or its
// shard do not fit that shape.
TensorShare share_of(const Parameter& parameter, const Hyperparameters& values, int tp_rank = 0,
                     int tp_ranks = 1);

// Of all the staged tensors of one optimizer. Throws InputError for a share that its rule cannot
// take.
StagedCost staged_cost(std::span<const TensorShare> shares, const Options& options);

// For those of the shares that are of `algorithm`. Allocates what staged_cost says, and throws as
// it does.
std::unique_ptr<StagedRule> make_staged_rule(Algorithm algorithm, backend::Backend& backend,
                                             std::span<const TensorShare> shares,
                                             const Options& options);

// The two passes of a tensor, as a plan takes them.
void append_passes(const ManagedTensor& managed, const kernels::TensorWork& tensor,
                   const StagedRule& rule, std::vector<kernels::TensorWork>& passes);

}  // namespace optbench::optim
