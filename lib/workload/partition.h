// A model, and the leaves of its gradient, dealt to the ranks of a mesh.
#pragma once

#include "lib/comm/mesh.h"
#include "lib/optim/parameter.h"
#include "lib/workload/gradient_source.h"
#include "lib/workload/parallel_roles.h"

namespace optbench::workload {

// The `index`th of `runs` runs of `count` leaves. If `runs` is a power of two, it is a subtree.
std::pair<int, int> run_of_leaves(int count, int runs, int index);

class Partition {
 public:
  // Throws InputError, naming the tensor or the factor that does not divide.
  Partition(const Model& model, const comm::Mesh& mesh, bool sequence_parallel);

  const comm::Mesh& mesh() const { return mesh_; }
  bool splits_any() const;
  bool sums_any_over_tp() const;

  // Empty if the rank has none of it.
  std::optional<optim::Placement> placement(size_t tensor, int rank) const;
  // The microbatches whose tokens a rank has.
  std::pair<int, int> microbatches(int count, int rank) const;
  // What a rank that has the tensor adds to its gradient, in ascending order.
  std::vector<int> leaves(size_t tensor, int rank, const GradientSource& source) const;

 private:
  struct Tensor {
    Shape shape;
    std::optional<Cut> cut;
    bool is_partial = false;
    int stage = 0;
    bool is_tied = false;  // and on two stages
    std::optional<int> expert_rank;
  };

  comm::Mesh mesh_;
  std::vector<Tensor> tensors_;
};

}  // namespace optbench::workload
