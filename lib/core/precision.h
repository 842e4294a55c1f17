// How a tensor's weight, gradient and moments are stored.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string_view>

#include "lib/core/dtype.h"
#include "lib/core/fp8_recipe.h"
#include "lib/core/hyperparameters.h"

namespace optbench {

enum class MasterFormat : uint8_t {
  fp32,
  fp16,       // scaled
  remainder,  // 16 bits that, with the bf16 parameter, make up an fp32 value
  none,
};

enum class Rounding : uint8_t { nearest, stochastic };

inline constexpr int kPerTensor = 0;

// The optimizer's own state. fp16 and fp8 are scaled. An fp32 parameter is its own fp32 master.
struct StateFormats {
  MasterFormat master = MasterFormat::fp32;
  DType exp_avg = DType::fp32;     // and SGD's momentum buffer
  DType exp_avg_sq = DType::fp32;  // and amsgrad's maximum
  int block = kPerTensor;          // elements per scale: kPerTensor, 32, 64, 128 or 256
  Rounding rounding = Rounding::nearest;
};

struct Precision {
  DType param = DType::bf16;
  DType grad = DType::fp32;
  StateFormats state;
  Fp8Recipe fp8 = {};  // of an FP8 parameter
};

enum class Slot : uint8_t { param, master, exp_avg, exp_avg_sq, max_exp_avg_sq, momentum_buffer };
inline constexpr std::array kSlots{Slot::param,      Slot::master,         Slot::exp_avg,
                                   Slot::exp_avg_sq, Slot::max_exp_avg_sq, Slot::momentum_buffer};
inline constexpr std::array kMoments{Slot::exp_avg, Slot::exp_avg_sq, Slot::max_exp_avg_sq,
                                     Slot::momentum_buffer};

std::string_view name_of(Slot slot);

template <class T>
struct PerSlot {
  std::array<T, kSlots.size()> items{};
  T& operator[](Slot slot) { return items[static_cast<size_t>(slot)]; }
  const T& operator[](Slot slot) const { return items[static_cast<size_t>(slot)]; }
  bool operator==(const PerSlot&) const = default;
};

struct SlotFormat {
  DType dtype = DType::fp32;
  bool scaled = false;
  int block = kPerTensor;
  Rounding rounding = Rounding::nearest;
  bool split = false;  // a remainder master: fp32 in value, 16 bits in memory

  bool lossless() const { return dtype == DType::fp32; }
  bool scaled_per_tensor() const { return scaled && block == kPerTensor; }
  int64_t scale_count(int64_t length) const;
  size_t code_bytes(int64_t length) const;
  bool operator==(const SlotFormat&) const = default;
};

// A Precision spelled out slot by slot; a trace may hold formats that no Precision names.
struct Storage {
  DType grad = DType::fp32;
  PerSlot<std::optional<SlotFormat>> slots;
  Fp8Recipe fp8 = {};  // none unless the parameter is FP8

  bool has(Slot slot) const { return slots[slot].has_value(); }
  const SlotFormat& format(Slot slot) const { return slots[slot].value(); }
  // Where the weight that the update reads is kept.
  Slot weight() const { return has(Slot::master) ? Slot::master : Slot::param; }
  bool has_fp8_param() const { return fp8.scaling != Fp8Scaling::none; }
  // What the weights are before any FP8 cast.
  DType model_dtype() const { return has_fp8_param() ? DType::bf16 : format(Slot::param).dtype; }
  bool lossless_state() const;
  bool has_tensor_scale() const;
  bool operator==(const Storage&) const = default;
};

// Throws InputError for a combination that cannot exist.
Storage storage_of(const Precision& precision, const Hyperparameters& rule = {});

}  // namespace optbench
