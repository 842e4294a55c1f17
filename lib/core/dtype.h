// Element types, and moving values that they hold exactly. Nothing here rounds.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string_view>

namespace optbench {

enum class DType : uint8_t { fp32, bf16, fp16, fp8 };  // fp8 is E4M3

struct DTypeTraits {
  std::string_view name;
  int bytes;
  int mantissa_bits;
  int min_exponent;  // of a normal number
  double max;
};

const DTypeTraits& traits(DType dtype);

// In any case, and as PyTorch, safetensors or Transformer Engine (uint8 for fp8) spell it.
std::optional<DType> dtype_spelt(std::string_view name);

inline size_t byte_size(DType dtype, int64_t count) {
  return static_cast<size_t>(count) * static_cast<size_t>(traits(dtype).bytes);
}

// `codes` need no alignment. Neither takes fp8, whose codes mean nothing without their scale.
void unpack(DType dtype, const std::byte* codes, std::span<float> values);
void pack_exact(DType dtype, std::span<const float> values, std::byte* codes);

}  // namespace optbench
