#include "lib/core/newton_schulz_steps.h"

#include <algorithm>

#include "lib/core/io/built_in_specs.h"

namespace optbench {

std::vector<NewtonSchulzStep> newton_schulz_steps(const Hyperparameters& muon) {
  std::vector<NewtonSchulzStep> steps(static_cast<size_t>(muon["ns_steps"]),
                                      {muon["a"], muon["b"], muon["c"]});
  const Json& tables = built_in_specs().at("muon").at("coefficients");
  const auto table = tables.find(muon.choice("coefficient_type"));
  if (table == tables.end()) return steps;
  const Json& rows = table->at("steps");
  const bool cycles = table->at("then") == "cycle";
  for (size_t index = 0; index < steps.size(); ++index) {
    const Json& row = rows[cycles ? index % rows.size() : std::min(index, rows.size() - 1)];
    steps[index] = {row[0], row[1], row[2]};
  }
  return steps;
}

}  // namespace optbench
