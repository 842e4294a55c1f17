#include "lib/suite/topology_plan.h"

#include <fmt/format.h>

#include <bit>

#include "lib/core/errors.h"

namespace optbench::suite {
namespace {

bool is_power_of_two(int count) { return std::has_single_bit(static_cast<unsigned>(count)); }

int tree_depth(int leaves) {
  return static_cast<int>(std::bit_width(static_cast<unsigned>(leaves - 1)));
}

void note_inexact_sums(const CaseConfig& config, subject::Topology& topology) {
  const comm::Mesh& mesh = topology.partition.mesh();
  const int data = mesh.size(comm::GroupKind::dp_cp);
  const int partial = topology.partition.sums_any_over_tp() ? mesh.tp : 1;
  const int tied = mesh.pp > 1 ? 2 : 1;
  const bool is_native = config.distributed.reduce == optim::ReduceOrder::native;
  const bool has_row_parts = !config.grads && config.sequence_parallel;
  std::vector<std::string>& reasons = topology.inexact_because;
  if (is_native && data * partial * tied > 1)
    reasons.emplace_back("--reduce native sums in the communicator's order");
  if (!is_power_of_two(data))
    reasons.push_back(fmt::format("dp x cp is {}, which is no power of two", data));
  if (!is_power_of_two(partial))
    reasons.push_back(
        fmt::format("gradients are summed over tp {}, which is no power of two", partial));
  if (has_row_parts && data > 1)
    reasons.emplace_back("a network's tokens are cut by both dp and sequence parallelism");
  if (reasons.empty()) return;

  // Adding a zero is exact, and of a synthetic microbatch's parts only one is not zero.
  const int microbatches = config.batching().microbatches;
  const int terms = microbatches * (has_row_parts ? workload::kSequenceParts : 1);
  const int outer = std::max(partial, tied);
  const int among_ranks = is_native ? data - 1 + outer - 1 : tree_depth(data) + tree_depth(outer);
  topology.summation_depth =
      std::min(terms - 1, tree_depth(microbatches * workload::kSequenceParts) + among_ranks);
}

}  // namespace

subject::Topology plan_topology(const CaseConfig& config, const workload::Model& model,
                                const comm::Mesh& mesh) {
  subject::Topology topology{workload::Partition(model, mesh, config.sequence_parallel),
                             config.distributed};
  const int microbatches = topology.options.microbatches = config.batching().microbatches;
  if (const int data = mesh.size(comm::GroupKind::dp_cp); microbatches < data)
    throw InputError(fmt::format(
        "--microbatches {} cannot be divided among the {} ranks of dp x cp", microbatches, data));
  if (!config.grads && topology.partition.splits_any() && workload::kSequenceParts % mesh.tp != 0)
    throw InputError(fmt::format("tp {} does not divide the {} chunks of the network", mesh.tp,
                                 workload::kSequenceParts));
  note_inexact_sums(config, topology);
  if (config.low_memory && topology.summation_depth)
    throw InputError("--low-memory cannot replay gradients whose sum is not the fixed tree's");
  return topology;
}

}  // namespace optbench::suite
