// How a tensor's weight, gradient and moments are stored.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string_view>
#include <vector>

#include "lib/core/codebook.h"
#include "lib/core/dtype.h"
#include "lib/core/fp8_recipe.h"
#include "lib/core/rule_spec.h"

namespace optbench {

enum class MasterFormat : uint8_t {
  fp32,
  fp16,       // scaled
  remainder,  // 16 bits that, with the bf16 parameter, make up an fp32 value
  none,
  kahan,  // a bf16 compensation: what rounding took from the bf16 parameter
};

enum class Rounding : uint8_t { nearest, stochastic };

inline constexpr int kPerTensor = 0;

// The optimizer's own state. fp16, fp8 and the 8-bit codebook are scaled. An fp32 parameter is its
// own fp32 master.
struct StateFormats {
  MasterFormat master = MasterFormat::fp32;
  DType exp_avg = DType::fp32;     // every first moment, such as SGD's momentum buffer
  DType exp_avg_sq = DType::fp32;  // every second moment, such as amsgrad's maximum
  int block = kPerTensor;          // elements per scale: kPerTensor, 32, 64, 128 or 256
  Rounding rounding = Rounding::nearest;

  bool has_codebook() const { return exp_avg == DType::codebook || exp_avg_sq == DType::codebook; }
  // The block of all scaled state. A codebook never has one scale for a tensor.
  int scale_block() const { return block == kPerTensor && has_codebook() ? kCodebookBlock : block; }
};

struct Precision {
  DType param = DType::bf16;
  DType grad = DType::fp32;
  StateFormats state;
  Fp8Recipe fp8 = {};  // of an FP8 parameter
};

struct SlotFormat {
  DType dtype = DType::fp32;
  bool scaled = false;
  int block = kPerTensor;
  Rounding rounding = Rounding::nearest;
  // A master that is the bf16 parameter and 16 bits of its own: a remainder, whose dtype is fp32,
  // or a Kahan compensation.
  bool split = false;
  std::shared_ptr<const Codebook> codebook = nullptr;  // set exactly if `dtype` is codebook

  bool is_remainder() const { return split && lossless(); }
  // As traces and checkpoints name it.
  std::string_view name() const { return is_remainder() ? "remainder" : traits(dtype).name; }
  bool lossless() const { return dtype == DType::fp32; }
  bool scaled_per_tensor() const { return scaled && block == kPerTensor; }
  int64_t scale_count(int64_t length) const;
  size_t code_bytes(int64_t length) const;
  bool operator==(const SlotFormat& other) const;
};

// A Precision spelled out slot by slot; a trace may hold formats that no Precision names.
struct Storage {
  DType grad = DType::fp32;
  PerSlot<std::optional<SlotFormat>> slots;
  Fp8Recipe fp8 = {};     // none unless the parameter is FP8
  Algorithm algorithm{};  // whose moments the slots are

  const RuleSpec& rule() const { return rule_of(algorithm); }
  bool has_known_rule() const { return algorithm != Algorithm::unknown; }
  // The moment that the rule lists first. The tensor may lack it, as under SGD with no momentum.
  Slot first_moment() const { return rule().slots.front().slot; }
  // Whether the tensor has been stepped by a rule whose state includes the count.
  bool has_count() const { return rule().uses_count && has(first_moment()); }
  // The slot of the rule's moving average of that order, if the tensor has it.
  std::optional<Slot> average(int order) const;
  bool has(Slot slot) const { return slots[slot].has_value(); }
  const SlotFormat& format(Slot slot) const { return slots[slot].value(); }
  // Where the weight that the update reads is kept.
  Slot weight() const { return has(Slot::master) ? Slot::master : Slot::param; }
  // Where the updates add up: under Kahan summation, in the weight plus its compensation.
  Slot accumulator() const {
    return has(Slot::compensated_weight) ? Slot::compensated_weight : weight();
  }
  bool has_fp8_param() const { return fp8.scaling != Fp8Scaling::none; }
  // What the weights are before any FP8 cast.
  DType model_dtype() const { return has_fp8_param() ? DType::bf16 : format(Slot::param).dtype; }
  bool lossless_state() const;
  bool has_tensor_scale() const;
  // Whether the library keeps one value of the slot for each row or column, and not each weight.
  bool is_factored(Slot slot) const;
  // Without the moments that a logical tensor of that shape does not keep.
  Storage for_shape(const Shape& shape) const;
  bool operator==(const Storage&) const = default;
};

// Throws InputError for a combination that cannot exist.
Storage storage_of(const Precision& precision, const Hyperparameters& values = {});

}  // namespace optbench
