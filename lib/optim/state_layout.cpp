#include "lib/optim/state_layout.h"

#include <fmt/format.h>

#include "lib/core/errors.h"
#include "lib/core/text.h"

namespace optbench::optim {
namespace {

using kernels::Codec;

// In the order of the kernels' state indices.
constexpr std::array kStateSlots{Slot::master, Slot::exp_avg, Slot::exp_avg_sq};

size_t padded(size_t bytes) { return (bytes + 63) / 64 * 64; }

Codec codec_of(const std::optional<SlotFormat>& format) {
  if (!format) return Codec::none;
  if (format->split) return Codec::remainder;
  switch (format->dtype) {
    case DType::fp32:
      return Codec::fp32;
    case DType::bf16:
      return Codec::bf16;
    case DType::fp16:
      return format->scaled ? Codec::scaled_fp16 : Codec::fp16;
    default:
      return Codec::scaled_fp8;
  }
}

kernels::Formats formats_of(const Storage& storage) {
  kernels::Formats formats{
      codec_of(storage.slots[Slot::param]), codec_of(SlotFormat{.dtype = storage.grad}),
      codec_of(storage.slots[Slot::master]), codec_of(storage.slots[Slot::exp_avg]),
      codec_of(storage.slots[Slot::exp_avg_sq])};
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

// Calls place(state, codes, scales) with the offsets of each state, and gives the end of the last.
template <class Place>
size_t place_states(const Storage& storage, int64_t length, size_t offset, Place place) {
  for (size_t state = 0; state < kStateSlots.size(); ++state) {
    if (!storage.has(kStateSlots.at(state))) continue;
    const SlotFormat& format = storage.format(kStateSlots.at(state));
    const size_t scales = offset + padded(format.code_bytes(length));
    place(state, offset, scales);
    offset = scales + padded(byte_size(DType::fp32, format.scale_count(length)));
  }
  return offset;
}

Precision precision_of(const Parameter& parameter, StateFormats formats) {
  // So that one optimizer can hold a model's 16-bit and fp32 tensors, whatever its master format.
  if (parameter.dtype == DType::fp32) formats.master = MasterFormat::none;
  return {parameter.dtype, parameter.grad_dtype, formats};
}

}  // namespace

size_t state_bytes(const Precision& precision, int64_t length) {
  return place_states(storage_of(precision), length, 0, [](size_t, size_t, size_t) {});
}

StateLayout lay_out_state(backend::Backend& backend, const std::vector<Parameter>& parameters,
                          const StateFormats& formats) {
  StateLayout layout;
  for (const Parameter& parameter : parameters) {
    try {
      layout.bytes += state_bytes(precision_of(parameter, formats), element_count(parameter.shape));
    } catch (const InputError& error) {
      throw InputError(fmt::format("parameter {}: {}", quote(parameter.name), error.what()));
    }
  }
  layout.memory = backend.allocate(layout.bytes);
  size_t offset = 0;
  for (const Parameter& parameter : parameters) {
    const Storage storage = storage_of(precision_of(parameter, formats));
    kernels::TensorWork work;
    work.length = element_count(parameter.shape);
    work.param = parameter.data;
    work.grad = parameter.grad;
    work.formats = formats_of(storage);
    work.block = formats.block;
    work.group = static_cast<uint32_t>(parameter.group);
    work.id = static_cast<uint32_t>(layout.tensors.size());
    offset =
        place_states(storage, work.length, offset, [&](size_t state, size_t codes, size_t scales) {
          work.state[state] = {layout.memory.get() + codes,
                               reinterpret_cast<float*>(layout.memory.get() + scales)};
        });
    layout.tensors.push_back(work);
  }
  return layout;
}

}  // namespace optbench::optim
