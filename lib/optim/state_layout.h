// Places every tensor's state in one allocation, and describes it to the kernels.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <vector>

#include "kernels/fp8_cast.h"
#include "kernels/tensor_work.h"
#include "lib/backend/backend.h"
#include "lib/core/precision.h"
#include "lib/optim/parameter.h"

namespace optbench::optim {

// How many values of a slot a piece of `length` elements keeps, in a logical tensor of that shape.
// A piece that is not empty keeps all of a factored moment.
int64_t stored_length(const Storage& storage, Slot slot, const Shape& shape, int64_t length);

// What an optimizer allocates for such a piece.
size_t state_bytes(const Storage& storage, const Shape& shape, int64_t length);

kernels::Codec codec_of(const std::optional<SlotFormat>& format);
kernels::Codec codec_of(DType dtype);  // with no scale

// Which of the kernels' states holds a slot other than the parameter.
int state_index(const Storage& storage, Slot slot);

// Throws InputError, naming the parameter.
Storage storage_for(const Parameter& parameter, const std::vector<ParamGroup>& groups,
                    const StateFormats& formats, const Fp8Recipe& fp8);

inline kernels::IndexMap index_map_of(const ElementMap& map) {
  return {map.stride, map.base, map.run, map.first};
}

// A logical tensor whose rule reaches beyond the element, and the shard of it that one rank
// updates.
struct TensorShare {
  std::string name;
  Hyperparameters values;  // of its group, when the optimizer was made
  Shape shape;
  MatrixLayout matrices;
  TensorShard shard;
  int tp_rank = 0;
  int tp_ranks = 1;

  // Of any tp rank's shard, if the tensor is split. An empty shard has a run of 0.
  ElementMap elements_of(int rank) const {
    const int64_t stride = shard.elements.stride;
    const int64_t base = std::min(stride, rank * shard.pitch);
    return {stride, base, std::min(shard.pitch, stride - base)};
  }
};

// Of a parameter that is a flat piece of a larger tensor. An FP8 one shares its scales with other
// ranks, so its casts are left to whoever made it.
struct PieceOfTensor {
  Shape shape;  // of the logical tensor
  ElementMap logical;
  Shape grid;  // the matrix that FP8 scales cover
  ElementMap in_grid;
  std::optional<TensorShare> share = std::nullopt;
};

// One parameter and all that the optimizer knows of it.
struct ManagedTensor {
  // Every step reads these two and the gradient's pointer, so they lie together.
  int64_t steps = 0;
  // Weights to start the next update from, where the parameter would have to change to hold them.
  std::vector<float> pending_weights;
  Parameter parameter;
  Storage storage;
  kernels::TensorWork work;
  std::optional<kernels::CastWork> cast;
  std::optional<PieceOfTensor> piece;
  // Set if the rule is staged, unless the tensor was dealt to another rank.
  std::optional<TensorShare> share;

  const Shape& logical_shape() const { return piece ? piece->shape : parameter.shape; }
  const Shape& cast_shape() const { return piece ? piece->grid : parameter.shape; }
};

struct StateLayout {
  Memory memory;
  size_t bytes = 0;
  std::vector<ManagedTensor> tensors;
};

// Moments start as zeros, and masters unwritten. Throws InputError, naming the parameter, first.
// `pieces` is empty, or has one for each parameter.
StateLayout lay_out_state(backend::Backend& backend, const std::vector<Parameter>& parameters,
                          const std::vector<ParamGroup>& groups, const StateFormats& formats,
                          const Fp8Recipe& fp8, const std::vector<PieceOfTensor>& pieces = {});

}  // namespace optbench::optim
