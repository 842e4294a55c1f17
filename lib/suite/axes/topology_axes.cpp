// The axes that say how a case is spread over ranks.
#include <fmt/format.h>
#include <fmt/ranges.h>
#include <re2/re2.h>

#include <array>
#include <set>

#include "lib/core/errors.h"
#include "lib/core/text.h"
#include "lib/suite/axes/axis_sections.h"
#include "lib/suite/axes/domains.h"

namespace optbench::suite {
namespace {

using optim::ReduceOrder;
using optim::ShardingType;
using optim::TpMode;

constexpr std::array<std::pair<const char*, int comm::Mesh::*>, 5> kFactors{
    {{"tp", &comm::Mesh::tp},
     {"cp", &comm::Mesh::cp},
     {"dp", &comm::Mesh::dp},
     {"pp", &comm::Mesh::pp},
     {"ep", &comm::Mesh::ep}}};

Axis factor_axis(const char* name, const char* help, const char* alias, Setter<uint64_t> set) {
  return {name,    name,   "1", help, count_domain(1, comm::kMaxRanks, std::move(set)),
          nullptr, {alias}};
}

// Takes tp2+dp4, and what people also write: tp=2 dp=4, TP2xDP4.
comm::Mesh mesh_named(const std::string& text) {
  static const RE2 term(R"([ x+_/:;-]*([tcdpe]p) *=? *([0-9]{1,6}) *)");
  const std::string lower = lowercase(text);
  re2::StringPiece rest(lower);
  comm::Mesh mesh;
  std::set<std::string> seen;
  std::string name;
  bool is_sound = !lower.empty();
  for (int size = 0; is_sound && !rest.empty();) {
    is_sound = RE2::Consume(&rest, term, &name, &size) && size > 0 && seen.insert(name).second;
    for (const auto& [known, member] : kFactors) {
      if (name == known) mesh.*member = size;
    }
  }
  if (!is_sound) throw InputError(quote(text) + " is not a layout");
  return mesh;
}

Domain layout_domain() {
  const auto canonical = [](const std::string& text) {
    const comm::Mesh mesh = mesh_named(text);
    std::vector<std::string> terms;
    for (const auto& [name, member] : kFactors) {
      if (mesh.*member > 1) terms.push_back(fmt::format("{}{}", name, mesh.*member));
    }
    return terms.empty() ? "dp1" : fmt::format("{}", fmt::join(terms, "+"));
  };
  return {ValueType::text, "a layout such as tp2+dp4", canonical,
          [](CaseConfig& c, const std::string& v) { c.reshard_to = mesh_named(v); }};
}

}  // namespace

std::vector<Axis> topology_axes() {
  const auto with_ranks = [](const CaseConfig& c) { return c.has_ranks(); };
  return {
      factor_axis("tp", "tensor-parallel ranks", "tensor_model_parallel_size", STORE_IN(mesh.tp)),
      factor_axis("cp", "context-parallel ranks", "context_parallel_size", STORE_IN(mesh.cp)),
      factor_axis("dp", "data-parallel ranks", "data_parallel_size", STORE_IN(mesh.dp)),
      factor_axis("pp", "pipeline stages", "pipeline_model_parallel_size", STORE_IN(mesh.pp)),
      factor_axis("ep", "expert-parallel ranks; they are among the dp x cp ranks",
                  "expert_model_parallel_size", STORE_IN(mesh.ep)),
      {"world",
       "world",
       "any",
       "the number of ranks; it keeps the layouts that have this many, and fills in --dp if that "
       "is not given",
       count_domain(
           1, comm::kMaxRanks, [](CaseConfig&, uint64_t) {}, "any"),
       nullptr,
       {"world_size"}},
      {"microbatches", "micro", "auto",
       "microbatches of all ranks in a step; auto is the suite's largest dp x cp",
       count_domain(1, comm::kMaxRanks, STORE_IN(distributed.microbatches), "auto")},
      {"use_distributed_optimizer", "sharded", "false",
       "shard the optimizer's state; each of the dp x cp ranks keeps a part",
       boolean_domain(STORE_IN(distributed.sharded))},
      {"reduce", "reduce", "ordered",
       "the order of the gradients' sum; ordered is a fixed tree, and native is the communicator's "
       "own",
       choice_domain<ReduceOrder>(
           {{"ordered", ReduceOrder::ordered}, {"native", ReduceOrder::native}},
           STORE_IN(distributed.reduce)),
       with_ranks},
      {"ddp_bucket_size",
       "bucket",
       "auto",
       "elements in a bucket of gradients; auto is max(40M, 1M x dp)",
       count_domain(1, kMaxElements, STORE_IN(distributed.bucket_size), "auto"),
       with_ranks,
       {"bucket_size"}},
      {"sequence_parallel", "sp", "false",
       "sequence parallelism; each tp rank then has a part of the norm layers' gradients",
       boolean_domain(STORE_IN(sequence_parallel))},
      {"calculate_per_token_loss", "per_token", "false",
       "average the loss over tokens; microbatches have uneven numbers of them, and their sum is "
       "divided by the total",
       boolean_domain(STORE_IN(distributed.per_token_loss))},
      {"overlap_param_gather", "deferred", "false",
       "leave the gather of parameters to the next forward pass",
       boolean_domain(STORE_IN(distributed.overlap_param_gather))},
      {"muon_tp_mode", "tp_mode", "duplicated", "how Muon orthogonalises a matrix that tp splits",
       choice_domain<TpMode>({{"duplicated", TpMode::duplicated},
                              {"distributed", TpMode::distributed},
                              {"blockwise", TpMode::blockwise}},
                             STORE_IN(muon_tp_mode)),
       [](const CaseConfig& c) { return c.uses(Algorithm::muon) && c.mesh.tp > 1; }},
      {"sharding_type", "sharding", "fully_sharded_model_space",
       "how a checkpoint is sharded; it applies to the one that the resume check saves",
       choice_domain<ShardingType>(
           {{"fully_sharded_model_space", ShardingType::fully_sharded_model_space},
            {"dp_zero_gather_scatter", ShardingType::dp_zero_gather_scatter}},
           STORE_IN(sharding_type)),
       [](const CaseConfig& c) {
         return c.has_ranks() && c.checks.names.contains("resume") &&
                c.checkpoint != CheckpointKind::none;
       }},
      {"reshard_to", "to", "none",
       "the layout that loads the checkpoint; the resume check saves under the case's own",
       or_word("none", layout_domain())},
  };
}

}  // namespace optbench::suite
