#include "lib/optim/coefficients.h"

#include <fmt/format.h>

#include "kernels/update_rule.h"
#include "lib/core/errors.h"
#include "lib/core/rule_spec.h"

namespace optbench::optim {
namespace {

using Preparation = void (*)(const Hyperparameters&, kernels::Coefficients&);

Preparation preparation_of(Algorithm algorithm) {
#define OPTBENCH_PREPARATION(name) \
  if (algorithm == Algorithm::name) return &kernels::Kernel<kernels::Rule::name>::prepare;
  OPTBENCH_RULES_WITH_KERNELS(OPTBENCH_PREPARATION)
#undef OPTBENCH_PREPARATION
  throw InputError(
      fmt::format("optbench can judge {}, but has no kernel to run it", rule_of(algorithm).title));
}

}  // namespace

void require_kernel(Algorithm algorithm) { preparation_of(algorithm); }

kernels::Coefficients coefficients_for(const Hyperparameters& in_force, int64_t step,
                                       uint64_t seed) {
  const bool is_decoupled = rule_of(in_force).is_decoupled(in_force);
  kernels::Coefficients c{
      .sign = in_force.maximize ? -1.0F : 1.0F,
      .step_size = static_cast<float>(in_force.lr),
      .decay = is_decoupled ? static_cast<float>(in_force.lr * in_force.weight_decay) : 0,
      .l2 = static_cast<float>(in_force.weight_decay),
      .coupled = !is_decoupled,
      .step = static_cast<uint64_t>(step),
      .seed = seed};
  preparation_of(in_force.algorithm)(in_force, c);
  return c;
}

}  // namespace optbench::optim
