// Tells which ranks hold replicas of a tensor, where the recorder could not know: a job that it
// found by itself may reduce its gradients by hand, or split its tensors by hand.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "lib/step/trace/ledger_file.h"
#include "lib/step/trace/trace_file.h"

namespace optbench::subject {

// Two ranks hold replicas if, at the first step that has the tensor, its weights or its gradients
// are equal. So a lost broadcast and a lost reduction each still show. Constant weights, as of a
// new bias, say nothing: they count as equal only if all of the two ranks' other weights are. Nor
// do the weights of a pipeline's stages, which may be drawn from one seed.
class SharedTensors {
 public:
  // Takes the ranks' files of one step, each once, and then `settle`. `ledger` may be null.
  void add(const TraceFile& file, const LedgerFile* ledger);
  // Gives true if the step shows whole models of one shape that share no tensor.
  bool settle();

  // Fills in the replicas that the file leaves open.
  void complete(TraceFile& file) const;

 private:
  struct Marks {
    int rank = 0;
    Shape shape;
    size_t weights = 0;     // a hash, or 0 if they are constant
    size_t gradient = 0;    // a hash, or 0 if there is none or it is zero
    bool has_loss = false;  // the rank's passes start from a loss, as only a last stage's do
  };
  using Key = std::pair<int64_t, std::string>;  // a launch, and a tensor's name

  std::vector<int> groups_of(const std::vector<Marks>& marks) const;

  std::map<Key, std::vector<Marks>> open_;
  std::map<int, size_t> models_;  // by rank: a hash of all its weights that are not constant
  bool may_be_split_ = false;     // a tensor of this step says who holds it, or may be a shard
  std::map<Key, std::map<int, int>> groups_;  // by rank, the lowest rank that has a replica
};

}  // namespace optbench::subject
