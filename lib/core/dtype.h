// Number formats, and moving values that they hold exactly. Nothing here rounds.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string_view>

namespace optbench {

// In the order of their specs in tools/python/optbench/formats.json. fp8 is E4M3. kahan is the
// sum of a bf16 parameter and its bf16 compensation, so only a master has it.
enum class DType : uint8_t { fp32, bf16, fp16, fp8, codebook, kahan };

struct FormatSpec {
  // A minifloat has a sign, an exponent and a mantissa. A codebook's codes index a table of values.
  // A compensated value is the sum of two bf16 values: its `bits` are those of the second, and its
  // mantissa and exponent those of the finest minifloat whose error is never less.
  enum class Grid : uint8_t { minifloat, codebook, compensated };

  std::string_view name;
  int bits = 0;
  Grid grid = Grid::minifloat;
  int mantissa_bits = 0;
  int min_exponent = 0;  // of a normal number
  double max = 0;
  bool saturates = false;  // a value beyond `max` becomes `max`, and not infinity
  // What a scale maps the largest value that it covers to; 0 if the library never scales the
  // format.
  float scaled_max = 0;
  bool needs_scale = false;           // its codes mean nothing without one
  std::string_view safetensors = {};  // the dtype of its codes in a file
};

const FormatSpec& traits(DType dtype);

// A minifloat's name, in any case, or as PyTorch, safetensors or Transformer Engine (uint8 for fp8)
// spell it.
std::optional<DType> dtype_spelt(std::string_view name);

inline size_t byte_size(DType dtype, int64_t count) {
  return static_cast<size_t>(count) * static_cast<size_t>(traits(dtype).bits) / 8;
}

// `codes` need no alignment. Both functions take only fp32, bf16 and fp16.
void unpack(DType dtype, const std::byte* codes, std::span<float> values);
void pack_exact(DType dtype, std::span<const float> values, std::byte* codes);

}  // namespace optbench
