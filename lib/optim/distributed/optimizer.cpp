#include "lib/optim/distributed/optimizer.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <utility>

#include "lib/comm/host_values.h"
#include "lib/core/errors.h"
#include "lib/core/host/ieee_mode.h"
#include "lib/core/text.h"
#include "lib/optim/distributed/fp8_shards.h"
#include "lib/optim/distributed/rank_agreement.h"
#include "lib/optim/distributed/sharded_files.h"
#include "lib/optim/distributed/sharded_transfer.h"
#include "lib/optim/engine.h"
#include "lib/optim/state_access.h"

namespace optbench::optim {
namespace {

std::unique_ptr<Engine> engine_for(const RankBuffers& rank, const std::vector<ParamGroup>& groups,
                                   const Options& options) {
  std::vector<Parameter> parameters = rank.parameters;
  std::vector<PieceOfTensor> pieces;
  for (size_t index = 0; index < parameters.size(); ++index) {
    Parameter& piece = parameters[index];
    const TensorShard& shard = rank.layout.places[index].shard;
    const Range owned = rank.owned(index);
    const CastGrid grid = cast_grid(piece.shape, shard, options.fp8);
    pieces.push_back({piece.shape, shard.elements.from(owned.begin), grid.shape,
                      grid.elements.from(owned.begin),
                      rank.layout.share(index, piece, groups[piece.group].values, rank.position)});
    piece.shape = {owned.length};
    piece.data = static_cast<std::byte*>(piece.data) + byte_size(piece.dtype, owned.begin);
    piece.grad = rank.owned_gradient(index);
  }
  return std::make_unique<Engine>(
      std::vector{make_member(rank.backend, parameters, groups, options, pieces)}, options.step);
}

// Widens an owned piece to the rank's whole shard. The result is valid only for reading weights.
ManagedTensor whole_shard(ManagedTensor piece, const Parameter& parameter, const Range& owned,
                          int64_t length) {
  piece.work.param = parameter.data;
  piece.work.length = length;
  piece.piece.value().in_grid.first -= owned.begin;
  if (piece.cast) piece.cast->codes = static_cast<uint8_t*>(parameter.data);
  return piece;
}

// Collective. Fills in request.sum_of_squares and request.zeros for the whole model's gradient. The
// sum is exact and always reduced over the world, so that all ranks clip or skip by the same
// number.
void measure_global_norm(const RankBuffers& rank, backend::StepPlan& plan,
                         std::span<const kernels::TensorInput> inputs,
                         kernels::NormRequest& request) {
  const backend::ProfilerRange range(*rank.backend, "optbench norm");
  std::vector<kernels::TensorInput> counted(inputs.begin(), inputs.end());
  std::vector<kernels::TensorInput> replicas = counted;
  for (size_t index = 0; index < inputs.size(); ++index)
    (rank.is_counted(index) ? replicas : counted)[index].grad = nullptr;

  kernels::PartialNorm own = plan.sum_squares(counted);
  // A replica adds nothing to the norm, but an overflow in it alone must still skip the step.
  if (const double others = plan.sum_squares(replicas).sum_of_squares; !std::isfinite(others))
    own.sum_of_squares += others;

  comm::Communicator& world = *rank.groups.world;
  int64_t depth = 0;
  for (const kernels::PartialNorm& part : comm::gather_values(world, "the gradient norm", own)) {
    request.sum_of_squares += part.sum_of_squares;
    request.zeros += part.zeros;
    depth = std::max(depth, part.depth);
  }
  if (!kernels::needs_exact_sum(request.sum_of_squares, depth + world.size(), request.loss_scale))
    return;

  kernels::ExactSum total{};
  for (const kernels::ExactSum& part :
       comm::gather_values(world, "the exact gradient norm", plan.sum_squares_exactly(counted))) {
    for (int i = 0; i < kernels::kExactDigits; ++i) total.digit[i] += part.digit[i];
  }
  request.sum_of_squares = kernels::round_to_double(total);
}

}  // namespace

struct DistributedOptimizer::Parts {
  Parts(RankBuffers buffers, const std::vector<ParamGroup>& groups, const Options& options)
      : rank(std::move(buffers)),
        local(engine_for(rank, groups, options)),
        engine(*local.engine_),
        finaliser(rank),
        casts(rank, engine.tensors),
        left_out(rank.parameters.size()),
        defers_gather(rank.options.overlap_param_gather) {
    engine.measure_over_ranks = std::bind_front(&measure_global_norm, std::cref(rank));
    engine.tp_peers = {rank.groups.tp.get(),
                       [this](const char* what, void* data, DType dtype, int64_t length) {
                         const GroupSum::Values values{comm::bytes_at(data), dtype, length};
                         finaliser.sums_.all_reduce_packed(*rank.groups.tp, what, {&values, 1});
                       }};
    for (size_t index = 0; index < rank.parameters.size(); ++index) {
      shards.push_back(whole_shard(*engine.tensors[index], rank.parameters[index],
                                   rank.owned(index), rank.layout.places[index].range.length));
    }
  }

  RankBuffers rank;
  Optimizer local;
  Engine& engine;
  GradientFinaliser finaliser;
  Fp8Shards casts;
  std::vector<ManagedTensor> shards;
  std::vector<bool> left_out;
  bool defers_gather;
  // Buckets [0, stale_buckets) are not yet gathered. The forward pass reaches them last.
  size_t stale_buckets = 0;
};

void unify_groups(comm::Communicator& world, Grouping& grouping) {
  struct Use {
    ParamGroup group;
    uint32_t first_id = UINT32_MAX;
  };
  std::vector<Use> uses;
  for (const ParamGroup& group : grouping.groups) uses.push_back({group});
  for (const Parameter& parameter : grouping.parameters) {
    uint32_t& first = uses.at(parameter.group).first_id;
    first = std::min(first, parameter.id.value_or(UINT32_MAX));
  }
  std::vector<Use> all;
  for (const std::vector<Use>& list : comm::gather_lists(world, "the parameter groups", uses))
    all.insert(all.end(), list.begin(), list.end());
  std::stable_sort(all.begin(), all.end(),
                   [](const Use& a, const Use& b) { return a.first_id < b.first_id; });
  std::vector<ParamGroup>& groups = grouping.groups;
  const auto index_of = [&](const ParamGroup& group) {
    return static_cast<size_t>(std::find(groups.begin(), groups.end(), group) - groups.begin());
  };
  groups.clear();
  for (const Use& use : all) {
    if (index_of(use.group) == groups.size()) groups.push_back(use.group);
  }
  for (Parameter& parameter : grouping.parameters)
    parameter.group = index_of(uses[parameter.group].group);
}

DistributedOptimizer::DistributedOptimizer(std::shared_ptr<backend::Backend> backend,
                                           const comm::ProcessGroups& groups,
                                           const std::vector<Parameter>& parameters,
                                           const std::vector<ParamGroup>& param_groups,
                                           const Options& options,
                                           const DistributedOptions& distributed) {
  if (!groups.world || !groups.tp || !groups.dp_cp || !groups.expt_dp)
    throw InputError("the optimizer needs groups from comm::make_process_groups");
  comm::all_or_none(*groups.world, "the making of the optimizer", [&] {
    parts_ = std::make_unique<Parts>(
        RankBuffers(std::move(backend), groups, parameters, param_groups, options, distributed),
        param_groups, options);
  });
  require_matching_ranks(parts_->rank, param_groups, options);
}

DistributedOptimizer::DistributedOptimizer(DistributedOptimizer&& other) noexcept = default;
DistributedOptimizer& DistributedOptimizer::operator=(DistributedOptimizer&& other) noexcept =
    default;
DistributedOptimizer::~DistributedOptimizer() = default;

const Parameter& DistributedOptimizer::parameter(size_t index) const {
  local().parameter(index);  // refuses an index past the end
  return parts_->rank.parameters[index];
}

Range DistributedOptimizer::owned(size_t index) const {
  parameter(index);
  return parts_->rank.owned(index);
}

const Optimizer& DistributedOptimizer::local() const { return parts_->local; }

const RankCost& DistributedOptimizer::cost() const { return parts_->rank.cost; }

void DistributedOptimizer::read_parameter(size_t index, int64_t begin,
                                          std::span<float> values) const {
  const std::string& name = parameter(index).name;
  const ManagedTensor& shard = parts_->shards[index];
  if (begin < 0 || std::ssize(values) > shard.work.length - begin) {
    throw InputError(
        fmt::format("cannot read {} values from element {} of the shard of {}, which has {}",
                    values.size(), begin, quote(name), shard.work.length));
  }
  const IeeeMode ieee;
  StateAccess(*parts_->rank.backend, shard).read(Slot::param, begin, values);
}

void DistributedOptimizer::set_weights(const ShardWeights& weights) {
  const IeeeMode ieee;
  for (size_t index = 0; index < parts_->shards.size(); ++index) {
    const ManagedTensor& tensor = *parts_->engine.tensors[index];
    StateAccess(*parts_->rank.backend, tensor)
        .write(tensor.storage.weight(), [&](int64_t begin, std::span<float> values) {
          weights(index, parts_->rank.owned(index).begin + begin, values);
        });
  }
  parts_->casts.cast([](size_t) { return true; });
  publish_parameters(/*defers=*/false);
}

void DistributedOptimizer::reload_model_params() {
  const IeeeMode ieee;
  parts_->local.reload_model_params();
  parts_->casts.remember_masters();
  publish_parameters(/*defers=*/false);
}

void DistributedOptimizer::zero_grad() {
  const RankBuffers& rank = parts_->rank;
  for (size_t index = 0; index < rank.layout.buffers.size(); ++index) {
    const BufferLayout::Buffer& buffer = rank.layout.buffers[index];
    rank.backend->clear(rank.gradients_at(index, 0), byte_size(buffer.grad_dtype, buffer.length));
  }
}

void DistributedOptimizer::set_token_count(int64_t tokens) {
  if (tokens < 0) throw InputError(fmt::format("a token count cannot be {}", tokens));
  parts_->finaliser.tokens_ = tokens;
}

void DistributedOptimizer::leave_out(size_t parameter) {
  this->parameter(parameter);
  parts_->left_out[parameter] = true;
}

StepResult DistributedOptimizer::step(const Closure& closure) {
  Parts& parts = *parts_;
  const RankBuffers& rank = parts.rank;
  rank.backend->refuse_graph_capture();
  const std::optional<double> loss =
      closure ? std::optional(closure(local().loss_scale())) : std::nullopt;
  const IeeeMode ieee;
  const std::vector<bool> left_out =
      std::exchange(parts.left_out, std::vector<bool>(parts.shards.size()));
  require_left_out_alike(rank, left_out);
  rank.options.finalize_gradients ? rank.options.finalize_gradients(parts.finaliser)
                                  : parts.finaliser.run_all();
  for (size_t index = 0; index < rank.parameters.size(); ++index)
    parts.local.set_gradient(index, left_out[index] ? nullptr : rank.owned_gradient(index));
  StepResult result = parts.local.step();
  result.loss = loss;
  if (result.success) {
    parts.casts.cast([&](size_t index) { return !left_out[index]; });
    publish_parameters(parts.defers_gather);
  }
  parts.finaliser.tokens_.reset();
  return result;
}

void DistributedOptimizer::publish_parameters(bool defers) {
  parts_->stale_buckets = parts_->rank.layout.sharded ? parts_->rank.layout.buckets.size() : 0;
  if (!defers) gather_from(0);
}

void DistributedOptimizer::gather_from(size_t bucket) {
  const RankBuffers& rank = parts_->rank;
  for (size_t& stale = parts_->stale_buckets; stale > bucket; --stale) {
    const BufferLayout::Bucket& next = rank.layout.buckets[stale - 1];
    const BufferLayout::Buffer& buffer = rank.layout.buffers[next.buffer];
    if (buffer.members == 1 || next.range.length == 0) continue;
    const backend::ProfilerRange range(*rank.backend, "optbench all_gather");
    if (!next.slices.empty()) {
      gather_slices(rank.group_of(buffer), kParameterGather, rank.parameters_at(next.buffer, 0),
                    buffer.dtype, next.slices, rank.options);
      continue;
    }
    rank.group_of(buffer).all_gather(kParameterGather,
                                     rank.parameters_at(next.buffer, next.range.begin),
                                     byte_size(buffer.dtype, next.range.length / buffer.members));
  }
}

void DistributedOptimizer::enable_pre_hook() { parts_->defers_gather = true; }

void DistributedOptimizer::disable_pre_hook(bool gathers) {
  parts_->defers_gather = false;
  if (gathers) gather_from(0);
}

void DistributedOptimizer::pre_forward(size_t parameter) {
  this->parameter(parameter);
  gather_from(parts_->rank.layout.places[parameter].bucket);
}

ShardedStateDict DistributedOptimizer::sharded_state_dict(ShardingType type) const {
  return collect_state(parts_->rank, parts_->engine, type);
}

void DistributedOptimizer::load_sharded_state_dict(const ShardedStateDict& state) {
  const IeeeMode ieee;
  distribute_state(parts_->rank, parts_->engine, state);
  // Only delayed FP8 scales are saved. Others depend on the layout, so a new cast recomputes them.
  parts_->casts.cast([&](size_t index) {
    return parts_->rank.storages[index].fp8.scaling != Fp8Scaling::delayed;
  });
  publish_parameters(/*defers=*/false);
}

void DistributedOptimizer::save_checkpoint(const std::filesystem::path& folder,
                                           ShardingType type) const {
  write_sharded_checkpoint(*parts_->rank.groups.world, sharded_state_dict(type), folder);
}

void DistributedOptimizer::load_checkpoint(const std::filesystem::path& folder) {
  const RankBuffers& rank = parts_->rank;
  try {
    load_sharded_state_dict(
        read_sharded_checkpoint(*rank.groups.world, folder,
                                [&](ShardedStateDict& listing) { keep_needed(rank, listing); }));
  } catch (const InputError& error) {
    throw InputError(fmt::format("cannot load {}: {}", quote(folder.string()), error.what()));
  }
}

}  // namespace optbench::optim
