// Who holds what of each tensor, as the ranks themselves say; and the logical state that follows.
#pragma once

#include "lib/subject/rank_subject.h"

namespace optbench::subject {

class Holdings {
 public:
  // The ranks, ascending, that hold the same elements.
  struct Copies {
    Piece piece;
    std::vector<int> ranks;
    int judge = 0;  // the one whose copy goes to the reference; replicas take turns by tensor
  };

  // Collective. Throws std::runtime_error unless the distinct pieces hold each element once.
  Holdings(comm::Communicator& peers, const std::vector<TensorRecord>& tensors,
           const RankSubject& subject);

  const std::vector<Copies>& pieces(size_t tensor) const { return tensors_[tensor].pieces; }
  const std::vector<Copies>& shards(size_t tensor) const { return tensors_[tensor].shards; }
  Piece judged_by(size_t tensor, int rank) const;
  int judge_of(size_t tensor, int64_t element) const;

  // What the scales of a state cover; empty if it is what they cover on one rank.
  std::vector<Piece> scale_ranges(size_t tensor, const SlotFormat& format) const;

 private:
  struct Tensor {
    std::vector<Copies> pieces;
    std::vector<Copies> shards;
    bool keeps_blocks = true;
  };

  std::vector<Tensor> tensors_;
};

// Reads the logical tensors. Every rank must make each call, and rank 0 gets the values.
class GatheredState final : public StateReader {
 public:
  GatheredState(comm::Communicator& peers, const Holdings& holdings, const StateReader& pieces)
      : peers_(peers), holdings_(holdings), pieces_(pieces) {}

  void read_state(size_t tensor, Slot slot, int64_t begin, std::span<float> values) const override;

 private:
  comm::Communicator& peers_;
  const Holdings& holdings_;
  const StateReader& pieces_;
};

}  // namespace optbench::subject
