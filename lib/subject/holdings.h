// Which ranks hold which pieces of each tensor, and a reader that joins the pieces again.
#pragma once

#include "lib/subject/rank_subject.h"

namespace optbench::subject {

class Holdings {
 public:
  // A piece, and the ranks that hold it, in ascending order.
  struct Copies {
    Piece piece;
    std::vector<int> ranks;
    int judge = 0;  // the rank whose copy is checked against the reference; it varies by tensor
  };

  // Collective. Throws std::runtime_error unless the distinct pieces hold each element once.
  Holdings(comm::Communicator& peers, const std::vector<TensorRecord>& tensors,
           const RankSubject& subject);

  const std::vector<Copies>& pieces(size_t tensor) const { return tensors_[tensor].pieces; }
  const std::vector<Copies>& shards(size_t tensor) const { return tensors_[tensor].shards; }
  // Set for a tensor that several pieces make up, and whose rule reaches beyond the element: the
  // rank that judges all of it.
  std::optional<int> judge_of_whole(size_t tensor) const { return tensors_[tensor].judge_of_whole; }
  Piece judged_by(size_t tensor, int rank) const;
  int judge_of(size_t tensor, int64_t element) const;

  // The pieces over which a slot's scales are laid; empty if the scales are as on a single rank.
  std::vector<Piece> scale_ranges(size_t tensor, const SlotFormat& format) const;

 private:
  struct Tensor {
    std::vector<Copies> pieces;
    std::vector<Copies> shards;
    bool keeps_blocks = true;
    int64_t length = 0;
    std::optional<int> judge_of_whole;
  };

  std::vector<Tensor> tensors_;
};

// Collective. Joins a range of a logical tensor into `values` on rank `root`; the other ranks'
// values are not used. The judge of each piece supplies it, by `read_own` from the piece's element
// `begin` on.
void gather_logical(comm::Communicator& peers, const std::vector<Holdings::Copies>& pieces,
                    int root, const optim::Range& range, std::span<float> values,
                    const std::function<void(int64_t begin, std::span<float>)>& read_own);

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
