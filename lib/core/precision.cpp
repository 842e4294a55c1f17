#include "lib/core/precision.h"

#include <fmt/format.h>

#include <algorithm>

#include "lib/core/errors.h"
#include "lib/core/shape.h"

namespace optbench {
namespace {

void require_possible(const Precision& precision) {
  const StateFormats& state = precision.state;
  if (precision.grad == DType::fp8) throw InputError("gradients must be fp32, bf16 or fp16");
  if (precision.param == DType::fp8) {
    validate(precision.fp8);
    if (precision.fp8.scaling == Fp8Scaling::none)
      throw InputError("FP8 parameters need an FP8 recipe");
    if (state.master != MasterFormat::fp32 && state.master != MasterFormat::fp16)
      throw InputError("FP8 parameters need an fp32 or fp16 master");
  }
  if (state.master == MasterFormat::remainder && precision.param != DType::bf16) {
    throw InputError("a remainder master needs bf16 parameters");
  }
  if (state.master == MasterFormat::fp16 && precision.param == DType::fp32) {
    throw InputError("fp32 parameters have no separate master, so it cannot be fp16");
  }
  constexpr std::array kBlocks{kPerTensor, 32, 64, 128, 256};
  if (std::find(kBlocks.begin(), kBlocks.end(), state.block) == kBlocks.end()) {
    throw InputError(
        fmt::format("a state block has 32, 64, 128 or 256 elements, not {}", state.block));
  }
}

SlotFormat state_format(DType dtype, const StateFormats& state) {
  const bool scaled = dtype == DType::fp16 || dtype == DType::fp8;
  return {dtype, scaled, scaled ? state.block : kPerTensor,
          dtype == DType::fp32 ? Rounding::nearest : state.rounding};
}

}  // namespace

std::string_view name_of(Slot slot) {
  static constexpr PerSlot<std::string_view> kNames{
      {"param", "master", "exp_avg", "exp_avg_sq", "max_exp_avg_sq", "momentum_buffer"}};
  return kNames[slot];
}

int64_t SlotFormat::scale_count(int64_t length) const {
  if (!scaled) return 0;
  return block == kPerTensor ? 1 : ceil_div(length, block);
}

size_t SlotFormat::code_bytes(int64_t length) const {
  return byte_size(split ? DType::bf16 : dtype, length);
}

bool Storage::lossless_state() const {
  return std::all_of(kSlots.begin(), kSlots.end(), [&](Slot slot) {
    return !has(slot) || format(slot).lossless() || (slot == Slot::param && has(Slot::master));
  });
}

bool Storage::has_tensor_scale() const {
  return std::any_of(kSlots.begin(), kSlots.end(),
                     [&](Slot slot) { return has(slot) && format(slot).scaled_per_tensor(); });
}

Storage storage_of(const Precision& precision, const Hyperparameters& rule) {
  require_possible(precision);
  const StateFormats& state = precision.state;
  Storage storage;
  storage.grad = precision.grad;
  SlotFormat param{.dtype = precision.param};
  if (precision.param != DType::fp32) {
    if (state.master == MasterFormat::none) {
      param.rounding = state.rounding;
    } else if (state.master == MasterFormat::fp16) {
      storage.slots[Slot::master] = state_format(DType::fp16, state);
    } else {
      storage.slots[Slot::master] = SlotFormat{.split = state.master == MasterFormat::remainder};
    }
  }
  storage.slots[Slot::param] = param;
  if (precision.param == DType::fp8) storage.fp8 = precision.fp8;
  if (rule.algorithm == Algorithm::sgd) {
    if (rule.momentum != 0)
      storage.slots[Slot::momentum_buffer] = state_format(state.exp_avg, state);
    return storage;
  }
  storage.slots[Slot::exp_avg] = state_format(state.exp_avg, state);
  storage.slots[Slot::exp_avg_sq] = state_format(state.exp_avg_sq, state);
  if (rule.amsgrad) storage.slots[Slot::max_exp_avg_sq] = storage.slots[Slot::exp_avg_sq];
  return storage;
}

}  // namespace optbench
