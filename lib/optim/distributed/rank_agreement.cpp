#include "lib/optim/distributed/rank_agreement.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <cstring>
#include <map>
#include <numeric>

#include "lib/comm/host_values.h"
#include "lib/core/errors.h"
#include "lib/core/hasher.h"
#include "lib/core/text.h"

namespace optbench::optim {
namespace {

std::string text_of(const Schedule& schedule) {
  const WeightDecayRamp ramp = schedule.weight_decay.value_or(WeightDecayRamp{});
  std::string text = fmt::format(
      "{} {}",
      std::tuple(static_cast<int>(schedule.style), schedule.warmup_steps, schedule.warmup_init,
                 schedule.decay_steps, schedule.wsd_steps, static_cast<int>(schedule.wsd_style)),
      std::tuple(schedule.weight_decay.has_value(), static_cast<int>(ramp.style), ramp.start,
                 ramp.end, ramp.steps));
  for (const Cycle& cycle : schedule.cycles)
    text += fmt::format(" {}",
                        std::tuple(cycle.length, cycle.warm_up, cycle.start, cycle.max, cycle.min));
  return text;
}

// Every option that decides which collectives a rank calls, or what its replicas compute. Functions
// cannot be compared, so the text only says whether there is an lr_function.
std::string text_of(const Options& options, const DistributedOptions& distributed) {
  const StateFormats& formats = options.formats;
  const StepOptions& step = options.step;
  return fmt::format(
      "{} {} {} {} {}", text_of(step.schedule), step.lr_function != nullptr,
      std::tuple(static_cast<int>(formats.master), traits(formats.exp_avg).name,
                 traits(formats.exp_avg_sq).name, formats.block, static_cast<int>(formats.rounding),
                 options.fp8.describe(), options.seed, static_cast<int>(options.gemm),
                 static_cast<int>(options.muon_tp_mode)),
      std::tuple(step.max_grad_norm, step.skip_non_finite, step.loss_scaling.dynamic,
                 step.loss_scaling.scale, step.loss_scaling.min_scale, step.loss_scaling.window,
                 step.loss_scaling.hysteresis),
      std::tuple(distributed.sharded, static_cast<int>(distributed.reduce),
                 distributed.microbatches, distributed.per_token_loss,
                 distributed.overlap_param_gather, distributed.transfer_bytes));
}

template <class Picks>
bool is_alike_over(comm::Communicator& group, const RankBuffers& rank, Picks picks) {
  const bool shards_differ = &group == rank.groups.tp.get();
  Hasher hash;
  for (size_t index = 0; index < rank.parameters.size(); ++index) {
    if (!picks(index)) continue;
    const Parameter& parameter = rank.parameters[index];
    const BufferLayout::Place& place = rank.layout.places[index];
    const Range& bucket = rank.layout.buckets[place.bucket].range;
    const MatrixLayout matrices = parameter.matrices.value_or(matrix_layout_of(parameter.shape));
    const std::string text = fmt::format(
        "{} {} {} {} {} {}", parameter.name,
        std::tuple(matrices.count, matrices.rows, matrices.column_blocks), matrices.row_kinds,
        std::tuple(to_text(parameter.shape), parameter.id.value_or(index), parameter.group,
                   traits(parameter.dtype).name, traits(parameter.grad_dtype).name,
                   parameter.placement.is_partial_over_tp, parameter.keeps_fp32_state),
        std::tuple(place.shard.room, place.shard.elements.stride,
                   shards_differ ? 0 : place.shard.elements.base),
        std::tuple(place.range.begin - bucket.begin, bucket.length));
    hash.add(std::as_bytes(std::span(text)));
  }
  return !comm::first_to_differ(group, "the check of the parameters", hash.hex());
}

// Names a process group whose ranks were given different parameters; empty if there is none.
std::string group_with_unlike_parameters(const RankBuffers& rank) {
  const auto is_expert = [&](size_t index) { return rank.layout.buffer_of(index).is_expert; };
  const auto is_tied = [&](size_t index) {
    return rank.parameters[index].placement.tie != Tie::none;
  };
  const comm::ProcessGroups& groups = rank.groups;
  std::string unlike;
  if (!is_alike_over(*groups.dp_cp, rank, std::not_fn(is_expert))) unlike = "dp_cp";
  if (!is_alike_over(*groups.expt_dp, rank, is_expert)) unlike = "expt_dp";
  if (!is_alike_over(*groups.tp, rank, [](size_t) { return true; })) unlike = "tp";
  if (groups.embedding && !is_alike_over(*groups.embedding, rank, is_tied))
    unlike = "the first and last stage";
  return unlike;
}

// A rank's claim to own a piece. In the serialised text, the parameter's name follows it.
struct Claim {
  Piece piece;
  int64_t elements = 0;
  size_t name_length = 0;
};

std::string claims_of(const RankBuffers& rank) {
  std::string text;
  for (size_t index = 0; index < rank.parameters.size(); ++index) {
    const Parameter& parameter = rank.parameters[index];
    const Claim claim{rank.layout.piece(index, rank.member_for(index)),
                      element_count(parameter.shape), parameter.name.size()};
    if (claim.piece.length > 0 && rank.is_counted(index))
      text.append(reinterpret_cast<const char*>(&claim), sizeof claim).append(parameter.name);
  }
  return text;
}

// A checkpoint finds a piece by its name, so a name that two stages use would load one stage's
// state into both.
void require_one_owner(const std::vector<std::string>& all_claims) {
  std::map<std::string, std::pair<int64_t, std::vector<Piece>>> tensors;
  for (const std::string& claims : all_claims) {
    Claim claim;
    for (size_t at = 0; at < claims.size(); at += sizeof claim + claim.name_length) {
      std::memcpy(&claim, claims.data() + at, sizeof claim);
      auto& [elements, pieces] = tensors[claims.substr(at + sizeof claim, claim.name_length)];
      elements = claim.elements;
      pieces.push_back(claim.piece);
    }
  }
  for (auto& [name, tensor] : tensors) {
    const std::string fault = coverage_error(tensor.second, tensor.first);
    if (fault.empty()) continue;
    throw InputError(
        fmt::format("in parameter {}, {}; a name must mean one tensor on all ranks, and its shards "
                    "must tile it",
                    quote(name), fault));
  }
}

}  // namespace

void require_matching_ranks(const RankBuffers& rank, const std::vector<ParamGroup>& param_groups,
                            const Options& options) {
  comm::Communicator& world = *rank.groups.world;
  const std::string unlike = group_with_unlike_parameters(rank);
  const std::string own_options = text_of(options, rank.options);
  const auto all_options = comm::gather_texts(world, "the check of the options", own_options);
  const auto all_groups = comm::gather_lists(world, "the check of the groups", param_groups);
  // Collectives are cut into other rounds for a GPU's memory than for the host's.
  const bool mixes_back_ends =
      comm::first_to_differ(world, "the check of the back ends", rank.backend->describe().backend)
          .has_value();
  comm::all_or_none(world, "the check of the ranks", [&] {
    if (mixes_back_ends) throw InputError("some ranks are on a GPU, and others on a CPU");
    if (own_options != all_options.front()) throw InputError("its options are not rank 0's");
    if (param_groups != all_groups.front())
      throw InputError("its parameter groups are not rank 0's; unify_groups makes them so");
    if (unlike.empty()) return;
    throw InputError(
        fmt::format("the ranks of {} were not given the same parameters: their names, shapes, ids, "
                    "dtypes, formats, groups or shards differ",
                    unlike));
  });
  const std::vector<std::string> claims =
      comm::gather_at_first(world, "the check of the pieces", claims_of(rank));
  comm::all_or_none(world, "the check of the owners", [&] { require_one_owner(claims); });
}

// For each parameter left out, its first holder adds (1 - holders) x hash(name) and every other
// holder adds the hash. The world's total is 0 if all holders leave it out, or none does.
void require_left_out_alike(const RankBuffers& rank, const std::vector<bool>& left_out) {
  uint64_t vote = 0;
  for (size_t index = 0; index < left_out.size(); ++index) {
    if (!left_out[index]) continue;
    const Parameter& parameter = rank.parameters[index];
    const BufferLayout::Buffer& buffer = rank.layout.buffer_of(index);
    const uint64_t holders = static_cast<uint64_t>(rank.groups.mesh.tp) *
                             static_cast<uint64_t>(buffer.members) *
                             (parameter.placement.tie == Tie::none ? 1 : 2);
    const bool is_first = rank.position.tp == 0 && buffer.member_at(rank.position) == 0 &&
                          parameter.placement.tie != Tie::copy;
    vote += (std::hash<std::string>()(parameter.name) | 1) * (is_first ? 1 - holders : 1);
  }
  const std::vector<uint64_t> votes =
      comm::gather_values(*rank.groups.world, "the check of left-out parameters", vote);
  if (std::accumulate(votes.begin(), votes.end(), uint64_t{0}) != 0)
    throw InputError(
        "a parameter was left out on only some of its ranks; one with no gradient for it should "
        "pass zeros");
}

}  // namespace optbench::optim
