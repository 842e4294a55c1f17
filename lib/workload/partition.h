// A model, and the leaves of its gradient, dealt to the ranks of a mesh.
#pragma once

#include "lib/comm/mesh.h"
#include "lib/optim/parameter.h"
#include "lib/workload/gradient_source.h"
#include "lib/workload/parallel_roles.h"

namespace optbench::workload {

class Partition {
 public:
  // Throws InputError, naming the tensor or the factor that does not divide.
  Partition(const Model& model, const comm::Mesh& mesh, bool sequence_parallel);

  const comm::Mesh& mesh() const { return mesh_; }
  bool splits_any() const;
  bool sums_any_over_tp() const;

  // The shard of the first tp rank, on whichever stage holds the tensor.
  TensorShard first_shard(size_t tensor) const;
  // Returns none if the rank holds no part of the tensor.
  std::optional<optim::Placement> placement(size_t tensor, int rank) const;
  // The range [first, end) of the `count` microbatches that the rank computes.
  std::pair<int, int> microbatches(int count, int rank) const;
  // The leaves that a rank which holds the tensor adds to the tensor's gradient, in ascending
  // order.
  std::vector<int> leaves(size_t tensor, int rank, const GradientSource& source) const;

 private:
  struct Tensor {
    Shape shape;
    std::optional<Cut> cut;
    bool is_partial = false;
    int stage = 0;
    bool is_tied = false;  // a tied embedding, with a copy on the first and on the last stage
    std::optional<int> expert_rank;
  };

  comm::Mesh mesh_;
  std::vector<Tensor> tensors_;
};

}  // namespace optbench::workload
