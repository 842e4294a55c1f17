#include "lib/optim/distributed/sharded_state.h"

#include <fmt/format.h>

#include "lib/core/errors.h"
#include "lib/core/safetensors.h"

namespace optbench::optim {

std::string_view name_of(ShardingType type) {
  return type == ShardingType::dp_zero_gather_scatter ? "dp_zero_gather_scatter"
                                                      : "fully_sharded_model_space";
}

size_t PieceArray::bytes() const { return element_bytes(dtype) * static_cast<size_t>(length); }

std::vector<PieceArray> piece_arrays(const Storage& storage, int64_t length) {
  using Content = PieceArray::Content;
  std::vector<PieceArray> arrays;
  for (const Slot slot : kSlots) {
    if (!storage.has(slot)) continue;
    const SlotFormat& format = storage.format(slot);
    const std::string key(name_of(slot));
    arrays.push_back(
        {key, slot, Content::codes, format.split ? "I16" : safetensors_name(format.dtype), length});
    if (format.scaled)
      arrays.push_back({key + ".scales", slot, Content::scales, "F32", format.scale_count(length)});
  }
  if (storage.fp8.scaling == Fp8Scaling::delayed) {
    arrays.push_back({"param.scales", Slot::param, Content::scales, "F32", 1});
    arrays.push_back({"param.delayed", Slot::param, Content::delayed_state, "F32",
                      1 + storage.fp8.history_length});
  }
  return arrays;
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
