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

// Collective. Gives every rank the same parameter groups, in the order that a single rank would
// have found, so some may be empty on this rank. Groups with equal settings are merged.
void unify_groups(comm::Communicator& world, Grouping& grouping);

// Fills in the weights of a parameter's shard, from its element `begin` on.
using ShardWeights = std::function<void(size_t parameter, int64_t begin, std::span<float> values)>;

// Functions are collective over the world unless marked "Local". Bad input throws InputError on all
// ranks and changes nothing. After a comm::RankError the optimizer can only be destroyed.
class DistributedOptimizer {
 public:
  // `parameters` are those that this rank has a shard of, with logical shapes, placements and null
  // pointers. Their values start as zeros. A name must mean the same tensor on all ranks.
  DistributedOptimizer(std::shared_ptr<backend::Backend> backend, const comm::ProcessGroups& groups,
                       const std::vector<Parameter>& parameters,
                       const std::vector<ParamGroup>& param_groups, const Options& options = {},
                       const DistributedOptions& distributed = {});
  DistributedOptimizer(DistributedOptimizer&& other) noexcept;
  DistributedOptimizer& operator=(DistributedOptimizer&& other) noexcept;
  ~DistributedOptimizer();

  // Local. The pointers cover the rank's whole shard. FP8 scales are laid out by cast_grid().
  const Parameter& parameter(size_t index) const;
  // Local. The part of a parameter's shard whose optimizer state this rank holds.
  Range owned(size_t index) const;
  // Local. The Optimizer of the owned parts, from which to read state, step counts and groups.
  const Optimizer& local() const;
  // Local. Reads decoded elements of a parameter's shard.
  void read_parameter(size_t index, int64_t begin, std::span<float> values) const;
  const RankCost& cost() const;

  // Sets the masters and parameters. `weights` is asked only for the elements that this rank owns.
  void set_weights(const ShardWeights& weights);
  // Resets each master to its owner's copy of the parameter, after the caller has written those.
  void reload_model_params();

  // Local, all three. set_token_count and leave_out apply to the next step only. That step throws
  // unless a parameter is left out on all of its ranks or on none.
  void zero_grad();
  void set_token_count(int64_t tokens);
  void leave_out(size_t parameter);

  // Runs the closure, finalises the gradients, updates, and gathers the parameters.
  StepResult step(const Closure& closure = nullptr);

  // With the hook enabled, a step leaves the parts that other ranks own stale, and pre_forward
  // gathers the buckets up to a parameter's. A dp_cp group's ranks must call it in the same order.
  void enable_pre_hook();
  void disable_pre_hook(bool gathers = true);
  void pre_forward(size_t parameter);

  // The dict includes the parameters. To load under another layout, a rank needs a dict whose
  // pieces cover its own.
  ShardedStateDict sharded_state_dict(
      ShardingType type = ShardingType::fully_sharded_model_space) const;
  void load_sharded_state_dict(const ShardedStateDict& state);
  // All ranks must see `folder`. A save that fails, or is killed, leaves the previous one intact.
  void save_checkpoint(const std::filesystem::path& folder,
                       ShardingType type = ShardingType::fully_sharded_model_space) const;
  void load_checkpoint(const std::filesystem::path& folder);

 private:
  struct Parts;

  void publish_parameters(bool defers);
  void gather_from(size_t bucket);

  std::unique_ptr<Parts> parts_;
};

}  // namespace optbench::optim
