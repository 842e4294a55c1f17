#include "lib/import/stand_ins.h"

#include <fmt/format.h>

#include <algorithm>
#include <numeric>

#include "lib/core/text.h"

namespace optbench::importer {
namespace {

// Ranks are threads of one process, unless the user names a number.
constexpr int64_t kMostRanksToKeep = 16;
constexpr int64_t kMostStandInRanks = 64;

void stand_in(Draft& draft, const std::string& axis, const std::string& value) {
  draft.drop(axis);
  draft.values.push_back({axis, value, {}, std::nullopt, true});
}

void drop_layout(Draft& draft) {
  for (const suite::Axis& axis : suite::axes()) {
    if (axis.section == "Topology") draft.drop(axis.name);
  }
}

// Megatron's dynamic scale starts at 2^32 and halves once a step, so a short run would end before
// its first update.
void settle_loss_scale(RecipeUse use, Draft& draft) {
  constexpr uint64_t kStepsToSettle = 40;
  constexpr double kSettledScale = 65536;
  const DraftValue* initial = draft.find("initial_loss_scale");
  if (initial == nullptr || parse_real(initial->value).value_or(0) <= kSettledScale) return;
  // `--steps auto` is short only for a model that is larger than the stand-in.
  const bool is_small = use == RecipeUse::run && !draft.is_flagged("model");
  if (draft.least_flagged("steps").value_or(is_small ? kStepsToSettle : 0) < kStepsToSettle)
    stand_in(draft, "initial_loss_scale", number_text(kSettledScale));
}

bool names_layout(const Draft& draft) {
  return std::any_of(suite::axes().begin(), suite::axes().end(), [&](const suite::Axis& axis) {
    return axis.section == "Topology" && draft.is_flagged(axis.name);
  });
}

int64_t factor_of(const Draft& draft, const char* axis) {
  return std::max<int64_t>(draft.size_of(axis), 1);
}

// The fewest replicas that still share the work, and that the experts can be divided among.
int64_t fewest_replicas(const Draft& draft, bool has_several) {
  const int64_t for_experts =
      factor_of(draft, "ep") / std::gcd(factor_of(draft, "ep"), factor_of(draft, "cp"));
  return std::max<int64_t>(for_experts, has_several ? 2 : 1);
}

void shrink_layout(Draft& draft) {
  if (draft.is_flagged("world") || draft.is_flagged("dp")) return draft.drop("world");
  const int64_t world = draft.size_of("world");
  if (world > 0 && world <= kMostRanksToKeep) return;
  draft.drop("world");
  const auto model_ranks = [&] {
    return factor_of(draft, "tp") * factor_of(draft, "cp") * factor_of(draft, "pp");
  };
  const DraftValue* sharded = draft.find("use_distributed_optimizer");
  const bool has_several =
      world > 0 ? world > model_ranks() : sharded != nullptr && sharded->value == "true";
  while (model_ranks() > kMostStandInRanks / fewest_replicas(draft, has_several)) {
    const char* largest = nullptr;
    for (const char* axis : {"pp", "ep", "cp", "tp"}) {
      if (!draft.is_flagged(axis) &&
          factor_of(draft, axis) > (largest == nullptr ? 2 : factor_of(draft, largest)))
        largest = axis;
    }
    if (largest == nullptr) break;
    stand_in(draft, largest, std::to_string(ceil_div(factor_of(draft, largest), 2)));
  }
  if (const int64_t replicas = fewest_replicas(draft, has_several); replicas > 1)
    stand_in(draft, "dp", std::to_string(replicas));
  if (world > 0)
    draft.warnings.push_back(
        fmt::format("fewer ranks stand in for the recipe's {}; --world {} asks for all",
                    with_commas(world), world));
}

// Whether Muon takes each tp rank's part of a fused QKV weight as one matrix. In GPT-2 that part is
// three blocks, which the checks cannot follow; in Llama it is one.
bool takes_qkv_shards_whole(const Draft& draft) {
  try {
    return draft.value_of("muon_tp_mode") == "blockwise" &&
           (draft.value_of("muon_split_qkv") == "false" ||
            draft.value_of("muon_no_split_qkv") == "true");
  } catch (const Unresolved&) {
    return false;
  }
}

// The smallest model that the layout divides.
std::string small_model(const Draft& draft) {
  const int64_t tp = factor_of(draft, "tp");
  const int64_t pp = factor_of(draft, "pp");
  const int64_t ep = factor_of(draft, "ep");
  if (ep == 1 && 8 % tp == 0 && 2 % pp == 0 && !takes_qkv_shards_whole(draft)) return "tiny";
  if (ep > 1 && 8 % tp == 0 && 4 % pp == 0 && 8 % ep == 0) return "tiny-moe";
  const int64_t heads = std::lcm<int64_t>(tp, 8);
  return fmt::format("{}:layers={}+hidden=16+ffn={}+heads={}+kv_heads={}+head_dim=2+vocab=136{}",
                     ep > 1 ? "mixtral" : "llama", std::lcm<int64_t>(pp, 2),
                     (ep > 1 ? 1 : 4) * heads, heads, heads,
                     ep > 1 ? fmt::format("+experts={}", ep) : "");
}

}  // namespace

bool fit_draft(RecipeUse use, Draft& draft) {
  if (use == RecipeUse::plan) {
    const bool has_size = draft.is_flagged("world") || draft.is_flagged("dp");
    if (draft.is_flagged("dp")) draft.drop("world");
    if (!has_size && draft.find("world") == nullptr) {
      stand_in(draft, "dp", std::to_string(fewest_replicas(draft, false)));
      draft.notes.emplace_back("it does not say how many GPUs there are; --world does");
    }
    if (!draft.is_flagged("model") && draft.find("model") == nullptr)
      draft.notes.emplace_back("it has no model's sizes; --model gives them");
    return true;
  }
  settle_loss_scale(use, draft);
  draft.drop("model");
  const bool is_timed = use == RecipeUse::bench;
  const bool has_layout = use != RecipeUse::settings_only && (!is_timed || names_layout(draft));
  if (has_layout) {
    shrink_layout(draft);
  } else {
    drop_layout(draft);
  }
  if (use != RecipeUse::settings_only && !draft.is_flagged("model"))
    stand_in(draft, "model", is_timed ? "gpt2" : small_model(draft));
  return has_layout;
}

}  // namespace optbench::importer
