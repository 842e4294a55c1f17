#include "lib/core/dtype.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <map>
#include <stdexcept>

#include "lib/core/host/vectorised.h"
#include "lib/core/text.h"

namespace optbench {
namespace {

static_assert(std::endian::native == std::endian::little, "files and digests are little-endian");

constexpr uint32_t kHalfRebias = (127U - 15) << 23;

uint32_t widen_half(uint32_t code) {
  const uint32_t magnitude = code & 0x7FFF;
  const uint32_t normal = (magnitude << 13) + (magnitude < 0x7C00 ? kHalfRebias : 2 * kHalfRebias);
  const auto subnormal =
      std::bit_cast<uint32_t>(static_cast<float>(static_cast<int32_t>(magnitude)) * 0x1p-24F);
  return (magnitude < 0x400 ? subnormal : normal) | ((code & 0x8000) << 16);
}

uint32_t shorten_half(uint32_t bits) {
  const uint32_t magnitude = bits & 0x7FFFFFFF;
  const uint32_t normal = std::min((magnitude - kHalfRebias) >> 13, 0x7C00U);
  const uint32_t subnormal =
      std::bit_cast<uint32_t>(std::bit_cast<float>(magnitude) + 0.5F) & 0x3FF;
  const uint32_t code = magnitude < 0x38800000 ? subnormal : normal;
  return (magnitude > 0x7F800000 ? 0x7E00 : code) | ((bits >> 16) & 0x8000);
}

OPTBENCH_VECTORISED void unpack_16(bool half, const std::byte* codes, std::span<float> values) {
  for (size_t i = 0; i < values.size(); ++i) {
    uint16_t code = 0;
    std::memcpy(&code, codes + 2 * i, 2);
    values[i] = std::bit_cast<float>(half ? widen_half(code) : uint32_t{code} << 16);
  }
}

OPTBENCH_VECTORISED void pack_16(bool half, std::span<const float> values, std::byte* codes) {
  for (size_t i = 0; i < values.size(); ++i) {
    const auto bits = std::bit_cast<uint32_t>(values[i]);
    const uint32_t upper = (bits & 0x7FFFFFFF) > 0x7F800000 ? 0x7FC0 : bits >> 16;
    const auto code = static_cast<uint16_t>(half ? shorten_half(bits) : upper);
    std::memcpy(codes + 2 * i, &code, 2);
  }
}

void refuse_fp8(DType dtype) {
  if (dtype == DType::fp8) throw std::logic_error("fp8 codes cannot be moved without their scale");
}

}  // namespace

const DTypeTraits& traits(DType dtype) {
  static constexpr std::array<DTypeTraits, 4> kTraits{{{"fp32", 4, 23, -126, 0x1.fffffep127},
                                                       {"bf16", 2, 7, -126, 0x1.fep127},
                                                       {"fp16", 2, 10, -14, 65504},
                                                       {"fp8", 1, 3, -6, 448}}};
  return kTraits.at(static_cast<size_t>(dtype));
}

std::optional<DType> dtype_spelt(std::string_view name) {
  static const std::map<std::string, DType> spellings{
      {"fp32", DType::fp32},   {"f32", DType::fp32},          {"float32", DType::fp32},
      {"float", DType::fp32},  {"bf16", DType::bf16},         {"bfloat16", DType::bf16},
      {"fp16", DType::fp16},   {"f16", DType::fp16},          {"float16", DType::fp16},
      {"half", DType::fp16},   {"fp8", DType::fp8},           {"e4m3", DType::fp8},
      {"f8_e4m3", DType::fp8}, {"float8_e4m3fn", DType::fp8}, {"uint8", DType::fp8}};
  const std::string word = lowercase(trimmed(name));
  const auto found = spellings.find(word.substr(word.starts_with("torch.") ? 6 : 0));
  return found == spellings.end() ? std::nullopt : std::optional(found->second);
}

void unpack(DType dtype, const std::byte* codes, std::span<float> values) {
  refuse_fp8(dtype);
  if (dtype != DType::fp32) {
    unpack_16(dtype == DType::fp16, codes, values);
  } else if (!values.empty()) {
    std::memcpy(values.data(), codes, values.size_bytes());
  }
}

void pack_exact(DType dtype, std::span<const float> values, std::byte* codes) {
  refuse_fp8(dtype);
  if (dtype != DType::fp32) {
    pack_16(dtype == DType::fp16, values, codes);
  } else if (!values.empty()) {
    std::memcpy(codes, values.data(), values.size_bytes());
  }
}

}  // namespace optbench
