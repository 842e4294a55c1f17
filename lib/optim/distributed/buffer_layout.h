// Where a rank's parameters lie in its flat buffers, and which rank owns each element. It is
// arithmetic only, so that a layout can be planned without being allocated.
#pragma once

#include <map>
#include <utility>
#include <vector>

#include "lib/comm/mesh.h"
#include "lib/core/precision.h"
#include "lib/optim/distributed/options.h"
#include "lib/optim/parameter.h"
#include "lib/optim/state_layout.h"

namespace optbench::optim {

// A rank's index in each of its groups.
struct Position {
  int tp = 0;
  int dp_cp = 0;
  int expt_dp = 0;
  int stage = 0;
};

Position position_of(const comm::Mesh& mesh, int rank);

// Consecutive elements of a shard or of a buffer.
struct Range {
  int64_t begin = 0;
  int64_t length = 0;
};

// The matrix over which an FP8 parameter's blocks are laid. It is the rank's own shard if tp cuts
// along block edges; otherwise it is the logical matrix, and the maxima are reduced over tp.
struct CastGrid {
  Shape shape;
  ElementMap elements;  // maps the shard's elements into that matrix
  bool spans_tp = false;
};

struct BufferLayout {
  // There is one buffer for each pair of parameter and gradient dtypes; experts get their own.
  struct Buffer {
    DType dtype;
    DType grad_dtype;
    bool is_expert;
    int members;  // the size of the group that reduces this buffer
    int64_t length;

    int member_at(const Position& position) const {
      return is_expert ? position.expt_dp : position.dp_cp;
    }
  };
  // The part of a buffer that one collective moves.
  struct Bucket {
    size_t buffer;
    Range range;
    // Of a bucket of dealt tensors: each member's slice. Any other bucket is sliced evenly.
    std::vector<Range> slices = {};
  };
  struct Place {
    size_t bucket = 0;
    Range range;  // in the buffer
    TensorShard shard;
    std::optional<int> owner = std::nullopt;  // the member that it was dealt to, whole
  };

  // Follows Megatron: last parameter first, each at a multiple of 64 elements, and buckets padded
  // to split evenly. Starts and slices are also multiples of the state's block, so none is split.
  //
  // Where the state is sharded, a tensor whose rule is staged is not sliced. Such tensors are dealt
  // to the members, the dearest first and each to the least loaded. `storages` names the rules, and
  // may be empty if none is staged.
  BufferLayout(const std::vector<Parameter>& parameters, const comm::Mesh& mesh,
               const StateFormats& formats, const DistributedOptions& options,
               const std::vector<Storage>& storages = {});

  const Buffer& buffer_of(size_t parameter) const {
    return buffers[buckets[places[parameter].bucket].buffer];
  }
  // The elements that one member of the reducing group updates: slice_of counts within a bucket's
  // buffer, owned within a parameter's shard, and piece maps those into the logical tensor.
  Range slice_of(const Bucket& bucket, int member) const;
  Range owned(size_t parameter, int member) const;
  Piece piece(size_t parameter, int member) const;
  // Whether this rank's piece is the copy that enters the norm and checkpoints. Of all the ranks
  // that hold an element, exactly one is counted.
  bool is_counted(size_t parameter, const Placement& placement, const Position& position) const;
  // Empty unless the parameter's rule is staged and this rank updates it. Throws InputError.
  std::optional<TensorShare> share(size_t index, const Parameter& parameter,
                                   const Hyperparameters& values, const Position& position) const;

  bool sharded;
  int tp;
  std::vector<Buffer> buffers;
  std::vector<Bucket> buckets;  // from the model's end to its start, then those of dealt tensors
  std::vector<Place> places;    // one for each parameter

 private:
  // The indices of the tensors that go whole to one member each, by buffer and then by bucket.
  using DealtTensors = std::map<std::pair<size_t, size_t>, std::vector<size_t>>;

  // Adds a buffer if none has the parameter's kind.
  size_t buffer_for(const Parameter& parameter, const comm::Mesh& mesh);
  void choose_owners(const std::vector<Parameter>& parameters, const std::vector<Storage>& storages,
                     const DealtTensors& dealt, const comm::Mesh& mesh);
  void deal(const std::vector<Parameter>& parameters, const std::vector<Storage>& storages,
            const std::vector<size_t>& dealt, int members);
  void add_dealt_bucket(size_t buffer, std::vector<size_t> dealt, int64_t alignment);
};

// Whether the blocks of the shard's state are, on every rank, blocks of the logical tensor.
bool keeps_state_blocks(const TensorShard& shard, const Storage& storage);

CastGrid cast_grid(const Shape& logical, const TensorShard& shard, const Fp8Recipe& recipe);

}  // namespace optbench::optim
