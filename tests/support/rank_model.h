// A small model on the ranks of a mesh, as a trainer would set it up.
#pragma once

#include "lib/backend/cpu_backend.h"
#include "lib/comm/threads.h"
#include "lib/optim/distributed/optimizer.h"

namespace optbench::test {

inline float weight_at(size_t parameter, int64_t element) {
  return static_cast<float>((element * 7 + parameter) % 31) / 16 - 1;
}

// "matrix" is 8x40 and cut between columns; "norm" has 40 elements and is whole on every rank.
class RankModel {
 public:
  RankModel(const comm::Group& world, const comm::Mesh& mesh, const optim::Options& options = {},
            const optim::DistributedOptions& distributed = {.sharded = true})
      : groups(comm::make_process_groups(world, mesh)),
        shards{shard_of({8, 40}, {1, 40 / mesh.tp}, groups.tp->rank()), whole_tensor({40})},
        optimizer(
            backend::make_cpu_backend({1, ""}), groups,
            {{.name = "matrix", .shape = {8, 40}, .dtype = DType::bf16, .placement = {shards[0]}},
             {.name = "norm", .shape = {40}, .dtype = DType::bf16}},
            {{{.lr = 0.1}}}, options, distributed) {
    optimizer.set_weights([&](size_t parameter, int64_t begin, std::span<float> values) {
      for (float& value : values)
        value = weight_at(parameter, shards.at(parameter).elements.logical(begin++));
    });
  }

  std::span<float> gradient(size_t parameter) const {
    return {static_cast<float*>(optimizer.parameter(parameter).grad),
            static_cast<size_t>(shards.at(parameter).length())};
  }

  // Every data-parallel rank has the same gradient, so its mean is exact.
  void fill_gradients() const {
    for (size_t parameter = 0; parameter < shards.size(); ++parameter) {
      int64_t index = 0;
      for (float& value : gradient(parameter))
        value = weight_at(static_cast<size_t>(optimizer.local().applied_steps()),
                          3 * shards.at(parameter).elements.logical(index++));
    }
  }

  optim::StepResult step() {
    fill_gradients();
    return optimizer.step();
  }

  std::vector<float> weights(size_t parameter) const {
    std::vector<float> values(static_cast<size_t>(shards.at(parameter).length()));
    optimizer.read_parameter(parameter, 0, values);
    return values;
  }

  comm::ProcessGroups groups;
  std::array<TensorShard, 2> shards;
  optim::DistributedOptimizer optimizer;
};

}  // namespace optbench::test
