#include "lib/core/dtype.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <map>
#include <stdexcept>

#include "lib/core/host/vectorised.h"
#include "lib/core/io/built_in_specs.h"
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

void require_plain_codes(DType dtype) {
  if (traits(dtype).needs_scale || traits(dtype).grid != FormatSpec::Grid::minifloat)
    throw std::logic_error("codes cannot be moved without their scale or their parameter");
}

std::vector<FormatSpec> read_formats() {
  using Grid = FormatSpec::Grid;
  const std::map<std::string, Grid> grids{{"minifloat", Grid::minifloat},
                                          {"codebook", Grid::codebook},
                                          {"compensated", Grid::compensated}};
  std::vector<FormatSpec> formats;
  for (const Json& spec : built_in_specs().at("formats"))
    formats.push_back({spec.at("name").get_ref<const std::string&>(), spec.at("bits"),
                       grids.at(spec.at("grid").get<std::string>()), spec.value("mantissa_bits", 0),
                       spec.value("min_exponent", 0), spec.at("max"),
                       spec.value("saturates", false), spec.value("scaled_max", 0.0F),
                       spec.value("needs_scale", false),
                       spec.at("safetensors").get_ref<const std::string&>()});
  return formats;
}

std::map<std::string, DType> read_spellings() {
  std::map<std::string, DType> spellings;
  uint8_t index = 0;
  for (const Json& spec : built_in_specs().at("formats")) {
    const auto dtype = static_cast<DType>(index++);
    if (traits(dtype).grid != FormatSpec::Grid::minifloat) continue;
    spellings[spec.at("name")] = spellings[spec.at("torch")] = dtype;
    for (const Json& word : spec.value("spellings", Json::array())) spellings[word] = dtype;
  }
  return spellings;
}

}  // namespace

const FormatSpec& traits(DType dtype) {
  static const std::vector<FormatSpec> formats = read_formats();
  return formats.at(static_cast<size_t>(dtype));
}

std::optional<DType> dtype_spelt(std::string_view name) {
  static const std::map<std::string, DType> spellings = read_spellings();
  const std::string word = lowercase(trimmed(name));
  const auto found = spellings.find(word.substr(word.starts_with("torch.") ? 6 : 0));
  return found == spellings.end() ? std::nullopt : std::optional(found->second);
}

void unpack(DType dtype, const std::byte* codes, std::span<float> values) {
  require_plain_codes(dtype);
  if (dtype != DType::fp32) {
    unpack_16(dtype == DType::fp16, codes, values);
  } else if (!values.empty()) {
    std::memcpy(values.data(), codes, values.size_bytes());
  }
}

void pack_exact(DType dtype, std::span<const float> values, std::byte* codes) {
  require_plain_codes(dtype);
  if (dtype != DType::fp32) {
    pack_16(dtype == DType::fp16, values, codes);
  } else if (!values.empty()) {
    std::memcpy(codes, values.data(), values.size_bytes());
  }
}

}  // namespace optbench
