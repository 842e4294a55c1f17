#include "lib/core/precision.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>

#include "lib/core/errors.h"
#include "lib/core/shape.h"

namespace optbench {
namespace {

void require_possible(const Precision& precision) {
  const StateFormats& state = precision.state;
  if (traits(precision.param).grid != FormatSpec::Grid::minifloat)
    throw InputError("parameters must be fp32, bf16, fp16 or FP8");
  if (state.exp_avg == DType::kahan || state.exp_avg_sq == DType::kahan)
    throw InputError("Kahan compensation is for the weights, not for a moment");
  if (state.has_codebook() && state.rounding == Rounding::stochastic &&
      state.master != MasterFormat::none)
    throw InputError(
        "8-bit codes round only to nearest; beside them, stochastic rounding is for weights with "
        "no "
        "master");
  if (traits(precision.grad).needs_scale || precision.grad == DType::kahan)
    throw InputError("gradients must be fp32, bf16 or fp16");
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
  if (state.master == MasterFormat::kahan && precision.param != DType::bf16)
    throw InputError("Kahan compensation needs bf16 parameters");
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
  const bool scaled = traits(dtype).scaled_max > 0;
  return {dtype, scaled, scaled ? state.scale_block() : kPerTensor,
          dtype == DType::fp32 ? Rounding::nearest : state.rounding};
}

SlotFormat moment_format(const SlotSpec& moment, const StateFormats& state) {
  if (moment.slot == Slot::compensated_weight) return {};
  SlotFormat format = state_format(moment.order == 1 ? state.exp_avg : state.exp_avg_sq, state);
  if (format.dtype == DType::codebook) {
    format.codebook = dynamic_codebook(moment.order == 1);
    format.rounding = Rounding::nearest;
  }
  return format;
}

}  // namespace

bool SlotFormat::operator==(const SlotFormat& other) const {
  return dtype == other.dtype && scaled == other.scaled && block == other.block &&
         rounding == other.rounding && split == other.split &&
         (codebook == other.codebook || *codebook == *other.codebook);
}

int64_t SlotFormat::scale_count(int64_t length) const {
  if (!scaled) return 0;
  return block == kPerTensor ? 1 : ceil_div(length, block);
}

size_t SlotFormat::code_bytes(int64_t length) const {
  return byte_size(split ? DType::bf16 : dtype, length);
}

std::optional<Slot> Storage::average(int order) const {
  const SlotSpec* moment = rule().average(order);
  return moment != nullptr && has(moment->slot) ? std::optional(moment->slot) : std::nullopt;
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

bool Storage::is_factored(Slot slot) const {
  if (is_weight(slot) || !has(slot) || rule().reach != Reach::tensor) return false;
  const auto is_by_lines = [](const SlotSpec& moment) {
    return moment.span != SlotSpec::Span::weight;
  };
  // A vector lacks the columns.
  return is_by_lines(rule().slots[rule().position_of(slot)]) &&
         std::ranges::all_of(rule().slots, [&](const SlotSpec& moment) {
           return !is_by_lines(moment) || has(moment.slot);
         });
}

Storage Storage::for_shape(const Shape& shape) const {
  Storage kept = *this;
  for (const SlotSpec& moment : rule().slots) {
    if (!moment.in_vectors && shape.size() < 2) kept.slots[moment.slot].reset();
  }
  return kept;
}

Storage storage_of(const Precision& precision, const Hyperparameters& values) {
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
    } else if (state.master == MasterFormat::kahan) {
      storage.slots[Slot::master] = SlotFormat{.dtype = DType::kahan, .split = true};
    } else {
      storage.slots[Slot::master] = SlotFormat{.split = state.master == MasterFormat::remainder};
    }
  }
  storage.slots[Slot::param] = param;
  if (precision.param == DType::fp8) storage.fp8 = precision.fp8;
  storage.algorithm = values.algorithm;
  for (const SlotSpec& moment : storage.rule().slots) {
    if (const DType dtype = moment.order == 1 ? state.exp_avg : state.exp_avg_sq;
        moment.only_fp32 && dtype != DType::fp32)
      throw InputError(fmt::format(
          "{}'s {} is kept only in fp32, not in {}: it is too short to gain", storage.rule().title,
          name_of(moment.slot), dtype == DType::codebook ? "8-bit codes" : traits(dtype).name));
    if (storage.rule().keeps(moment, values))
      storage.slots[moment.slot] = moment_format(moment, state);
  }
  return storage;
}

}  // namespace optbench
