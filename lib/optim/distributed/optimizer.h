// An optimizer over the ranks of a mesh, replicated or sharded. It owns the flat buffers that hold
// the rank's parameters and gradients. With ordered sums its bits are those of an Optimizer on one
// rank, wherever state scales cover the same elements.
#pragma once

#include <filesystem>

#include "lib/optim/distributed/gradient_finaliser.h"
#include "lib/optim/distributed/sharded_state.h"
#include "lib/optim/grouping.h"
#include "lib/optim/optimizer.h"

namespace optbench::optim {

// Gives every rank the groups of all, as one rank would have found them, so some may be empty here.
// Groups with equal settings become one. It is collective.
void unify_groups(comm::Communicator& world, Grouping& grouping);

// Fills in the weights of a parameter's shard, from its element `begin` on.
using ShardWeights = std::function<void(size_t parameter, int64_t begin, std::span<float> values)>;

// Unless it says "local", a function is collective over the world. A refusal is an InputError on
// all ranks, and changes nothing; after a comm::RankError the optimizer can only be destroyed.
class DistributedOptimizer {
 public:
  // The parameters that this rank has a shard of, with their logical shapes, their placements and
  // no memory. They start as zeros. A name must mean one tensor on all ranks.
  DistributedOptimizer(std::shared_ptr<backend::Backend> backend, const comm::ProcessGroups& groups,
                       const std::vector<Parameter>& parameters,
                       const std::vector<ParamGroup>& param_groups, const Options& options = {},
                       const DistributedOptions& distributed = {});
  DistributedOptimizer(DistributedOptimizer&& other) noexcept;
  DistributedOptimizer& operator=(DistributedOptimizer&& other) noexcept;
  ~DistributedOptimizer();

  // Local. Its pointers are to the whole shard. FP8 scales are in the shape of its cast_grid.
  const Parameter& parameter(size_t index) const;
  // Local: the part of that shard whose state is here.
  Range owned(size_t index) const;
  // Local: the optimizer of those parts, for their state, the counts and the groups.
  const Optimizer& local() const;
  // Local: elements of the shard, decoded.
  void read_parameter(size_t index, int64_t begin, std::span<float> values) const;
  const RankCost& cost() const;

  // Sets the masters and parameters. It asks each rank only for what it owns.
  void set_weights(const ShardWeights& weights);
  // After the shards were written from outside: resets the masters to the owners' values.
  void reload_model_params();

  // These three are local. The last two hold for one step; every rank that has a parameter must
  // leave it out alike, or the step is refused.
  void zero_grad();
  void set_token_count(int64_t tokens);
  void leave_out(size_t parameter);

  // Runs the closure, finalises the gradients, updates, and gathers the parameters.
  StepResult step(const Closure& closure = nullptr);

  // With the hook enabled, a step leaves other ranks' parts of the parameters stale. pre_forward
  // then gathers the buckets up to a parameter's; a dp_cp group must call it in one order.
  void enable_pre_hook();
  void disable_pre_hook(bool gathers = true);
  void pre_forward(size_t parameter);

  // It holds the parameters too. To load under another layout, a rank needs a dict with the pieces
  // that cover its own.
  ShardedStateDict sharded_state_dict(
      ShardingType type = ShardingType::fully_sharded_model_space) const;
  void load_sharded_state_dict(const ShardedStateDict& state);
  // A folder that all ranks see. A save that fails, or is killed, leaves the one before it whole.
  void save_checkpoint(const std::filesystem::path& folder,
                       ShardingType type = ShardingType::fully_sharded_model_space) const;
  void load_checkpoint(const std::filesystem::path& folder);

 private:
  struct Parts;

  void publish_parameters();
  void gather_from(size_t bucket);

  std::unique_ptr<Parts> parts_;
};

}  // namespace optbench::optim
