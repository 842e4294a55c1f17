#pragma once

#include <array>
#include <functional>

#include "lib/optim/distributed/rank_buffers.h"
#include "lib/optim/state_layout.h"

namespace optbench::optim {

// Casts a rank's pieces of the FP8 parameters, with the scales that the whole matrix would get.
class Fp8Shards {
 public:
  Fp8Shards(const RankBuffers& rank, const std::vector<ManagedTensor*>& tensors);

  // Collective. `is_due` picks the parameters to cast, and must answer alike on all ranks.
  void cast(const std::function<bool(size_t parameter)>& is_due);
  // Collective. Adds the masters' maxima to the delayed scales' history, after a reset of masters.
  void remember_masters();

 private:
  void measure(const std::function<bool(size_t parameter)>& is_due);

  struct Cast {
    size_t parameter;
    kernels::ShardCast work;
  };
  // The maxima that are reduced over the same groups are contiguous, and share one collective.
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
