#include "lib/suite/case_config.h"

#include <algorithm>

namespace optbench::suite {

int CaseConfig::fewest_microbatches() const {
  return std::max(mesh.size(comm::GroupKind::dp_cp),
                  reshard_to.value_or(mesh).size(comm::GroupKind::dp_cp));
}

workload::Batching CaseConfig::batching() const {
  return {distributed.microbatches > 0 ? distributed.microbatches : fewest_microbatches(),
          distributed.per_token_loss};
}

std::vector<Algorithm> CaseConfig::algorithms() const {
  std::vector<Algorithm> all{hyperparameters.algorithm};
  const auto add = [&](Algorithm rule) {
    if (std::ranges::count(all, rule) == 0) all.push_back(rule);
  };
  if (has_scalar_optimizer()) add(scalar_optimizer);
  for (const RuleChoice& choice : rule_choices) add(choice.algorithm);
  return all;
}

bool CaseConfig::uses(Algorithm rule) const { return std::ranges::count(algorithms(), rule) > 0; }

Algorithm CaseConfig::algorithm_for(const workload::TensorSpec& tensor) const {
  for (const RuleChoice& choice : rule_choices) {
    if (choice.pattern.matches(tensor.name)) return choice.algorithm;
  }
  return has_scalar_optimizer() && !tensor.is_hidden_matrix() ? scalar_optimizer
                                                              : hyperparameters.algorithm;
}

bool CaseConfig::keeps_fp32_state(const workload::TensorSpec& tensor) const {
  return matches_any(fp32_state, tensor.name) ||
         (fp32_vectors && tensor.grouping_shape().size() < 2);
}

Hyperparameters CaseConfig::settings_of(Algorithm rule) const {
  if (rule == hyperparameters.algorithm) return hyperparameters;
  const auto given = rule_fields.find(rule);
  Hyperparameters values = given == rule_fields.end() ? defaults_of(rule) : given->second;
  values.algorithm = rule;
  values.lr = hyperparameters.lr;
  values.weight_decay = hyperparameters.weight_decay;
  values.maximize = hyperparameters.maximize;
  return values;
}

std::vector<Storage> CaseConfig::storages() const {
  std::vector<Storage> all;
  for (const Algorithm rule : algorithms()) all.push_back(storage_of(precision, settings_of(rule)));
  return all;
}

std::string_view CaseConfig::inexact_products() const {
  if (!tests_library() || !uses(Algorithm::muon)) return "";
  if (gemm == kernels::Gemm::native) return "--gemm native sums in its library's order";
  if (muon_tp_mode == optim::TpMode::distributed && mesh.tp > 1)
    return "--muon-tp-mode distributed rounds each rank's part of a sum";
  return "";
}

subject::Promises CaseConfig::promises() const {
  subject::Promises promised = subject::promises_of(subject);
  if (!inexact_products().empty()) promised.reference_bits = false;
  return promised;
}

verify::RunFacts CaseConfig::facts() const {
  return {.promises = promises(),
          .storages = storages(),
          .is_trained = !grads,
          .has_loss_gap_limit = checks.max_loss_gap.has_value(),
          .is_distributed = has_ranks(),
          .has_several_ranks = mesh.world() > 1,
          .is_low_memory = low_memory};
}

}  // namespace optbench::suite
