#include "lib/core/hyperparameters.h"

#include "lib/core/require.h"

namespace optbench {

void validate(const Hyperparameters& values) {
  require_non_negative("lr", values.lr);
  require_fraction("beta1", values.beta1);
  require_fraction("beta2", values.beta2);
  require_non_negative("eps", values.eps);
  require_non_negative("weight_decay", values.weight_decay);
  require_fraction("momentum", values.momentum);
  require_fraction("dampening", values.dampening);
  if (values.algorithm == Algorithm::sgd && values.nesterov &&
      (values.momentum == 0 || values.dampening != 0)) {
    throw InputError("Nesterov needs a momentum and no dampening");
  }
}

void validate(const ParamGroup& group) {
  validate(group.values);
  require_non_negative("min_lr", group.min_lr);
  require_non_negative("lr_mult", group.lr_mult);
  require_non_negative("wd_mult", group.wd_mult);
  if (group.min_lr > group.values.lr) {
    throw InputError(fmt::format("min_lr ({}) must not exceed a group's lr ({})", group.min_lr,
                                 group.values.lr));
  }
}

}  // namespace optbench
