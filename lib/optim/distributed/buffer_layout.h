// Where a rank's parameters lie in its flat buffers, and which rank owns each element. It is
// arithmetic only, so that a layout can be planned without being allocated.
#pragma once

#include <vector>

#include "lib/comm/mesh.h"
#include "lib/core/precision.h"
#include "lib/optim/distributed/options.h"
#include "lib/optim/parameter.h"

namespace optbench::optim {

// A rank's index in each of its groups.
struct Position {
  int tp = 0;
  int dp_cp = 0;
  int expt_dp = 0;
  int stage = 0;
};

Position position_of(const comm::Mesh& mesh, int rank);

// Elements of a shard, or of a buffer.
struct Range {
  int64_t begin = 0;
  int64_t length = 0;
};

// The matrix whose blocks an FP8 parameter's scales cover: the rank's own shard where tp cuts along
// the blocks' edges, and otherwise the logical one, with its maxima reduced over tp.
struct CastGrid {
  Shape shape;
  ElementMap elements;  // from the shard into it
  bool spans_tp = false;
};

struct BufferLayout {
  // One for each pair of dtypes, and experts apart.
  struct Buffer {
    DType dtype;
    DType grad_dtype;
    bool is_expert;
    int members;  // of the group that reduces it
    int64_t length;

    int member_at(const Position& position) const {
      return is_expert ? position.expt_dp : position.dp_cp;
    }
  };
  // Its length is a multiple of its buffer's members.
  struct Bucket {
    size_t buffer;
    Range range;
  };
  struct Place {
    size_t bucket = 0;
    Range range;  // in the buffer
    TensorShard shard;
  };

  // As Megatron does it: last parameter first, each at a multiple of 64, and buckets padded to
  // split evenly. Both are also multiples of the state's block, so that no block straddles ranks.
  BufferLayout(const std::vector<Parameter>& parameters, const comm::Mesh& mesh,
               const StateFormats& formats, const DistributedOptions& options);

  const Buffer& buffer_of(size_t parameter) const {
    return buffers[buckets[places[parameter].bucket].buffer];
  }
  // What a member of the reducing group updates: of a bucket's buffer, and of a parameter's shard.
  Range slice_of(const Bucket& bucket, int member) const;
  Range owned(size_t parameter, int member) const;
  Piece piece(size_t parameter, int member) const;
  // Whether this rank's piece stands for its elements, in the norm and in a checkpoint. Of all that
  // hold an element, exactly one does.
  bool is_counted(size_t parameter, const Placement& placement, const Position& position) const;

  bool sharded;
  std::vector<Buffer> buffers;
  std::vector<Bucket> buckets;  // from the model's end to its start
  std::vector<Place> places;    // one for each parameter
};

// Whether the blocks of the shard's state are, on every rank, blocks of the logical tensor.
bool keeps_state_blocks(const TensorShard& shard, const Storage& storage);

CastGrid cast_grid(const Shape& logical, const TensorShard& shard, const Fp8Recipe& recipe);

}  // namespace optbench::optim
