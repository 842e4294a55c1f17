// The variants that the CUDA back end compiles: those of kernels/variants.h under their own
// numbers, and then some hot ones that are not worth their build time on a CPU.
#pragma once

#include "kernels/variants.h"

namespace optbench::kernels::cuda {

inline constexpr Codec kS16 = Codec::scaled_fp16;
inline constexpr Codec kS8 = Codec::scaled_fp8;

inline constexpr Codec kSigned = Codec::signed_codebook;
inline constexpr Codec kUnsigned = Codec::unsigned_codebook;

// All of them are Adam's.
inline constexpr Formats kHotOnGpu[] = {
    // FP8 parameters.
    {Codec::none, kF32, kF32, {kF32, kF32}},
    {Codec::none, kB16, kF32, {kF32, kF32}},
    {Codec::none, kF32, kF32, {kB16, kB16}},
    {Codec::none, kB16, kF32, {kB16, kB16}},
    // One scale for each tensor.
    {kB16, kF32, kF32, {kS16, kS16}, Scaling::tensor},
    {kB16, kB16, kF32, {kS16, kS16}, Scaling::tensor},
    {kB16, kF32, kF32, {kS8, kS8}, Scaling::tensor},
    {kB16, kB16, kF32, {kS8, kS8}, Scaling::tensor},
    // Formats that move too few bytes to hide the general kernel's instructions.
    {kF32, kF32, Codec::none, {kS8, kS8}, Scaling::block},
    {kB16, kF32, kF32, {kS8, kS8}, Scaling::block},
    {kB16, kB16, kF32, {kS8, kS8}, Scaling::block, true},
    {kF32, kF32, Codec::none, {kSigned, kUnsigned}, Scaling::block},
    {kB16, kF32, kF32, {kSigned, kUnsigned}, Scaling::block},
    {kB16, kB16, Codec::kahan, {kSigned, kUnsigned}, Scaling::block}};

inline constexpr VariantTable kGpuVariantTable = [] {
  VariantTable table = kVariantTable;
  for (Formats formats : kHotOnGpu) {
    formats.rule = Rule::adam;
    if (!variant_at(variant_of(formats)).is_hot)
      table.of[table.count++] = {formats, moment_count(formats), true};
  }
  return table;
}();

inline constexpr int kGpuVariantCount = kGpuVariantTable.count;

// Device code may call this only in a constant expression, since the table is on the host.
OPTBENCH_INLINE constexpr Variant gpu_variant_at(int variant) {
  return kGpuVariantTable.of[variant];
}

constexpr int gpu_variant_of(const Formats& formats) {
  for (int index = kVariantCount; index < kGpuVariantCount; ++index) {
    if (kGpuVariantTable.of[index].formats == formats) return index;
  }
  return variant_of(formats);
}

// The general variant with the same rule and number of moments.
constexpr int general_gpu_variant(int variant) {
  const Variant& known = kGpuVariantTable.of[variant];
  return known.is_hot ? variant_of(known.formats, false) : variant;
}

}  // namespace optbench::kernels::cuda
