#include "lib/optim/distributed/sharded_state.h"

#include <fmt/format.h>

#include "lib/core/errors.h"

namespace optbench::optim {

std::string_view name_of(ShardingType type) {
  return type == ShardingType::dp_zero_gather_scatter ? "dp_zero_gather_scatter"
                                                      : "fully_sharded_model_space";
}

void require_reshardable(ShardingType type, const comm::Mesh& saved, const comm::Mesh& loading) {
  if (type != ShardingType::dp_zero_gather_scatter) return;
  for (const auto& [name, before, after] : {std::tuple{"tp", saved.tp, loading.tp},
                                            {"pp", saved.pp, loading.pp},
                                            {"ep", saved.ep, loading.ep}}) {
    if (before == after) continue;
    throw InputError(fmt::format("{} can change only dp and cp, not {} from {} to {}; save with {}",
                                 name_of(type), name, before, after,
                                 name_of(ShardingType::fully_sharded_model_space)));
  }
}

}  // namespace optbench::optim
