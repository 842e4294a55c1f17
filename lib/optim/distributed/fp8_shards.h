#pragma once

#include <array>
#include <functional>

#include "lib/optim/distributed/rank_buffers.h"
#include "lib/optim/state_layout.h"

namespace optbench::optim {

// Casts a rank's pieces of the FP8 parameters, under scales that are those of the logical matrix.
class Fp8Shards {
 public:
  Fp8Shards(const RankBuffers& rank, const std::vector<ManagedTensor*>& tensors);

  // Both are collective, and `is_due` must answer alike on all ranks.
  void cast(const std::function<bool(size_t parameter)>& is_due);
  // After the masters were reset: a delayed scale takes note of their maximum.
  void remember_masters();

 private:
  void measure(const std::function<bool(size_t parameter)>& is_due);

  struct Cast {
    size_t parameter;
    kernels::ShardCast work;
  };
  // The maxima that are reduced over the same groups lie together.
  struct Segment {
    bool is_expert;
    bool spans_tp;
    uint32_t* first = nullptr;
    size_t count = 0;
  };

  const RankBuffers& rank_;
  Memory maxima_;
  std::vector<Cast> casts_;
  std::array<Segment, 4> segments_{{{false, false}, {false, true}, {true, false}, {true, true}}};
};

}  // namespace optbench::optim
