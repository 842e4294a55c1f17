#include "lib/optim/distributed/global_norm.h"

#include <cmath>

#include "lib/comm/host_values.h"

namespace optbench::optim {

void GlobalNorm::measure(backend::StepPlan& plan, std::span<const kernels::TensorInput> inputs,
                         kernels::NormRequest& request) {
  const backend::ProfilerRange range(*rank_.backend, "optbench norm");
  counted_.assign(inputs.begin(), inputs.end());
  replicas_.assign(inputs.begin(), inputs.end());
  for (size_t index = 0; index < inputs.size(); ++index)
    (rank_.is_counted(index) ? replicas_ : counted_)[index].grad = nullptr;

  kernels::PartialNorm own = plan.sum_squares(counted_);
  // A replica adds nothing to the norm, but an overflow in it alone must still skip the step.
  if (const double others = plan.sum_squares(replicas_).sum_of_squares; !std::isfinite(others))
    own.sum_of_squares += others;

  comm::Communicator& world = *rank_.groups.world;
  int64_t depth = 0;
  for (const kernels::PartialNorm& part : comm::gather_values(world, "the gradient norm", own)) {
    request.sum_of_squares += part.sum_of_squares;
    request.zeros += part.zeros;
    depth = std::max(depth, part.depth);
  }
  if (!kernels::needs_exact_sum(request.sum_of_squares, depth + world.size(), request.loss_scale))
    return;

  kernels::ExactSum total{};
  for (const kernels::ExactSum& part :
       comm::gather_values(world, "the exact gradient norm", plan.sum_squares_exactly(counted_))) {
    for (int i = 0; i < kernels::kExactDigits; ++i) total.digit[i] += part.digit[i];
  }
  request.sum_of_squares = kernels::round_to_double(total);
}

}  // namespace optbench::optim
