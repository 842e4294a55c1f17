#include "lib/suite/case_config.h"

namespace optbench::suite {

int CaseConfig::fewest_microbatches() const {
  return std::max(mesh.size(comm::GroupKind::dp_cp),
                  reshard_to.value_or(mesh).size(comm::GroupKind::dp_cp));
}

workload::Batching CaseConfig::batching() const {
  return {distributed.microbatches > 0 ? distributed.microbatches : fewest_microbatches(),
          distributed.per_token_loss};
}

verify::RunFacts CaseConfig::facts() const {
  return {.promises = promises(),
          .storages = {usual_storage()},
          .is_trained = !grads,
          .has_loss_gap_limit = checks.max_loss_gap.has_value(),
          .is_distributed = has_ranks(),
          .has_several_ranks = mesh.world() > 1,
          .is_low_memory = low_memory};
}

}  // namespace optbench::suite
