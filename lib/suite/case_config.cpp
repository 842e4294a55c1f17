#include "lib/suite/case_config.h"

#include "lib/verify/checks/fp32_check.h"
#include "lib/verify/checks/rounding_check.h"

namespace optbench::suite {

int CaseConfig::fewest_microbatches() const {
  return std::max(mesh.size(comm::GroupKind::dp_cp),
                  reshard_to.value_or(mesh).size(comm::GroupKind::dp_cp));
}

workload::Batching CaseConfig::batching() const {
  return {distributed.microbatches > 0 ? distributed.microbatches : fewest_microbatches(),
          distributed.per_token_loss};
}

bool CaseConfig::applies(std::string_view check) const {
  if (check == "grad_norm" && is_foreign()) return true;
  if (check == "drift" && drift_on_probe_only) return true;
  if (!checks.names.contains(std::string(check))) return false;
  if (check == "fp32") return verify::should_equal_fp32(usual_storage());
  if (check == "rounding") return verify::has_judged_noise(usual_storage());
  if (check == "loss") return !grads;
  if (check == "convergence") return !grads && checks.max_loss_gap;
  if (check == "topology") return has_ranks();
  return check != "replicas" || mesh.world() > 1;
}

}  // namespace optbench::suite
