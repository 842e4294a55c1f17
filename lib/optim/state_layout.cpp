#include "lib/optim/state_layout.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <iterator>
#include <utility>

#include "lib/backend/allocation.h"
#include "lib/core/errors.h"
#include "lib/core/text.h"
#include "lib/optim/coefficients.h"
#include "lib/optim/staged_rule.h"

namespace optbench::optim {
namespace {

using kernels::Codec;

constexpr std::span kStateSlots = std::span(kSlots).subspan<1>();  // all but the parameter

// Arrays that lie a large power of two apart evict each other from L1, which can halve the speed.
size_t padded(size_t bytes) {
  constexpr size_t kRound = size_t{32} << 20;
  return (bytes + 63) / 64 * 64 + (bytes > 0 && bytes % kRound == 0 ? 1024 : 0);
}

kernels::Formats formats_of(const Storage& storage) {
  kernels::Formats formats{codec_of(storage.slots[Slot::param]), codec_of(storage.grad),
                           codec_of(storage.slots[Slot::master])};
  formats.rule = static_cast<kernels::Rule>(storage.algorithm);
  Codec* next = formats.moment;
  for (const SlotSpec& moment : storage.rule().slots)
    *next++ = codec_of(storage.slots[moment.slot]);
  for (const std::optional<SlotFormat>& format : storage.slots.items) {
    if (!format) continue;
    if (format->scaled) {
      formats.scaling =
          format->block == kPerTensor ? kernels::Scaling::tensor : kernels::Scaling::block;
    }
    formats.stochastic = formats.stochastic || format->rounding == Rounding::stochastic;
  }
  return formats;
}

backend::ArrayRequest request_for(size_t bytes, bool needs_zeros) {
  return {bytes, padded(bytes), needs_zeros};
}

backend::ArrayRequest delayed_state_of(const Storage& storage) {
  const bool is_delayed = storage.fp8.scaling == Fp8Scaling::delayed;
  return request_for(is_delayed ? byte_size(DType::fp32, 1 + storage.fp8.history_length) : 0, true);
}

// A slot's codes and its scales. A master needs no zeros, since it is made from its parameter.
std::array<backend::ArrayRequest, 2> requests_for(const Storage& storage, Slot slot,
                                                  const Shape& shape, int64_t length) {
  const SlotFormat& format = storage.format(slot);
  const int64_t stored = stored_length(storage, slot, shape, length);
  return {request_for(format.code_bytes(stored), slot != Slot::master),
          request_for(byte_size(DType::fp32, format.scale_count(stored)), slot != Slot::master)};
}

kernels::CastScaling cast_scaling(const Fp8Recipe& recipe) {
  using kernels::CastScaling;
  if (recipe.scaling == Fp8Scaling::blockwise)
    return recipe.square_blocks ? CastScaling::tile_128 : CastScaling::row_128;
  if (recipe.scaling == Fp8Scaling::mxfp8) return CastScaling::mx_32;
  return recipe.scaling == Fp8Scaling::delayed ? CastScaling::delayed : CastScaling::tensorwise;
}

kernels::CastWork cast_of(const ManagedTensor& tensor, float* delayed_state) {
  const Fp8Recipe& recipe = tensor.storage.fp8;
  const int block = tensor.storage.format(Slot::master).block;
  const BlockShape matrix = as_matrix(tensor.cast_shape());
  return {.rows = matrix.rows,
          .columns = matrix.columns,
          .master_codec = tensor.work.formats.master,
          .master = tensor.work.state[kernels::kWeight],
          .master_block_shift =
              std::countr_zero(static_cast<uint64_t>(block == kPerTensor ? kMaxElements : block)),
          .codes = static_cast<uint8_t*>(tensor.parameter.data),
          .scales = tensor.parameter.fp8_scales,
          .scaling = cast_scaling(recipe),
          .delayed_state = delayed_state,
          .history_length = recipe.history_length,
          .most_recent = recipe.most_recent,
          .delayed_range = std::ldexp(448.0F, -recipe.margin)};
}

// Each slot's arrays lie end to end, so that small tensors make one stream for the prefetcher.
Memory place(backend::Backend& backend, std::vector<ManagedTensor>& tensors) {
  std::vector<backend::ArrayRequest> requests;
  std::vector<kernels::StateArray*> states;
  for (const Slot slot : kStateSlots) {
    for (ManagedTensor& tensor : tensors) {
      if (!tensor.storage.has(slot)) continue;
      std::ranges::copy(
          requests_for(tensor.storage, slot, tensor.logical_shape(), tensor.work.length),
          std::back_inserter(requests));
      states.push_back(&tensor.work.state[state_index(tensor.storage, slot)]);
    }
  }
  for (const ManagedTensor& tensor : tensors) requests.push_back(delayed_state_of(tensor.storage));
  const backend::AllocatedArrays arrays = backend::allocate_arrays(backend, requests);
  auto next = arrays.starts.begin();
  for (kernels::StateArray* state : states) {
    state->codes = *next++;
    state->scales = reinterpret_cast<float*>(*next++);
  }
  for (ManagedTensor& tensor : tensors) {
    std::byte* const delayed_state = *next++;
    if (!tensor.storage.has_fp8_param() || element_count(tensor.cast_shape()) == 0) continue;
    tensor.cast = cast_of(tensor, reinterpret_cast<float*>(delayed_state));
    const float first_scale = 1;
    if (tensor.storage.fp8.scaling == Fp8Scaling::delayed)
      backend.upload(&first_scale, sizeof first_scale, delayed_state);
  }
  return arrays.owner;
}

}  // namespace

Codec codec_of(const std::optional<SlotFormat>& format) {
  if (!format) return Codec::none;
  if (format->split) return format->is_remainder() ? Codec::remainder : Codec::kahan;
  if (format->codebook)
    return format->codebook->is_signed() ? Codec::signed_codebook : Codec::unsigned_codebook;
  if (format->scaled) return format->dtype == DType::fp16 ? Codec::scaled_fp16 : Codec::scaled_fp8;
  if (format->dtype == DType::fp32) return Codec::fp32;
  if (format->dtype == DType::bf16) return Codec::bf16;
  // An FP8 parameter has no codec, since the casts write it and the update does not.
  return format->dtype == DType::fp16 ? Codec::fp16 : Codec::none;
}

Codec codec_of(DType dtype) { return codec_of(SlotFormat{.dtype = dtype}); }

int state_index(const Storage& storage, Slot slot) {
  if (slot == Slot::master) return kernels::kWeight;
  return kernels::kFirstMoment + static_cast<int>(storage.rule().position_of(slot));
}

int64_t stored_length(const Storage& storage, Slot slot, const Shape& shape, int64_t length) {
  if (length == 0 || !storage.is_factored(slot)) return length;
  return element_count(storage.rule().slots[storage.rule().position_of(slot)].shape_for(shape));
}

size_t state_bytes(const Storage& storage, const Shape& shape, int64_t length) {
  size_t bytes = delayed_state_of(storage).room;
  for (const Slot slot : kStateSlots) {
    if (!storage.has(slot)) continue;
    for (const backend::ArrayRequest& array : requests_for(storage, slot, shape, length))
      bytes += array.room;
  }
  return bytes;
}

Storage storage_for(const Parameter& parameter, const std::vector<ParamGroup>& groups,
                    const StateFormats& formats, const Fp8Recipe& fp8) {
  Precision precision{parameter.dtype, parameter.grad_dtype, formats, fp8};
  if (parameter.keeps_fp32_state) {
    precision.state = {};
    if (formats.master == MasterFormat::remainder) precision.state.master = formats.master;
  }
  // So that one optimizer can hold a model's 16-bit and fp32 tensors, whatever its master format.
  if (parameter.dtype == DType::fp32) precision.state.master = MasterFormat::none;
  try {
    if (parameter.group >= groups.size())
      throw InputError(
          fmt::format("it is in group {}, but there are only {}", parameter.group, groups.size()));
    element_count(parameter.shape);
    require_kernel(groups[parameter.group].values.algorithm);
    return storage_of(precision, groups[parameter.group].values).for_shape(parameter.shape);
  } catch (const InputError& error) {
    throw InputError(fmt::format("parameter {}: {}", quote(parameter.name), error.what()));
  }
}

StateLayout lay_out_state(backend::Backend& backend, const std::vector<Parameter>& parameters,
                          const std::vector<ParamGroup>& groups, const StateFormats& formats,
                          const Fp8Recipe& fp8, const std::vector<PieceOfTensor>& pieces) {
  StateLayout layout;
  for (const Parameter& parameter : parameters) {
    ManagedTensor tensor;
    tensor.parameter = parameter;
    Parameter logical = parameter;
    if (!pieces.empty()) logical.shape = pieces[layout.tensors.size()].shape;
    tensor.storage = storage_for(logical, groups, formats, fp8);
    if (!pieces.empty())
      tensor.work.logical =
          index_map_of(tensor.piece.emplace(pieces[layout.tensors.size()]).logical);
    tensor.work.length = element_count(parameter.shape);
    tensor.work.param = parameter.data;
    tensor.work.formats = formats_of(tensor.storage);
    tensor.work.block = formats.scale_block();
    tensor.work.is_staged = is_staged(tensor.storage.rule());
    if (tensor.work.is_staged)
      tensor.share =
          tensor.piece ? tensor.piece->share : share_of(parameter, groups[parameter.group].values);
    layout.bytes += state_bytes(tensor.storage, logical.shape, tensor.work.length);
    layout.tensors.push_back(std::move(tensor));
  }
  layout.memory = place(backend, layout.tensors);
  return layout;
}

}  // namespace optbench::optim
