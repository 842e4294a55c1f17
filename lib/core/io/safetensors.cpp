#include "lib/core/io/safetensors.h"

#include <fmt/format.h>

#include <algorithm>
#include <numeric>

#include "lib/core/errors.h"
#include "lib/core/io/json.h"
#include "lib/core/text.h"

namespace optbench {
namespace {

constexpr std::string_view kMetadataKey = "__metadata__";

std::vector<int64_t> counts_at(const Json& entry, const char* key) {
  const auto list = entry.find(key);
  const auto is_count = [](const Json& item) {
    return item.is_number_unsigned() && item.get<uint64_t>() <= uint64_t{INT64_MAX};
  };
  if (list == entry.end() || !list->is_array() ||
      !std::all_of(list->begin(), list->end(), is_count)) {
    throw InputError(fmt::format("'{}' must be a list of whole numbers", key));
  }
  return list->get<std::vector<int64_t>>();
}

uint64_t element_bits(const std::string& dtype) {
  static const std::map<std::string, uint64_t> sizes{
      {"F4", 4},          {"F6_E2M3", 6}, {"F6_E3M2", 6}, {"BOOL", 8},    {"U8", 8},
      {"I8", 8},          {"F8_E4M3", 8}, {"F8_E5M2", 8}, {"F8_E8M0", 8}, {"F8_E4M3FNUZ", 8},
      {"F8_E5M2FNUZ", 8}, {"I16", 16},    {"U16", 16},    {"F16", 16},    {"BF16", 16},
      {"I32", 32},        {"U32", 32},    {"F32", 32},    {"I64", 64},    {"U64", 64},
      {"F64", 64},        {"C64", 64}};
  if (const auto found = sizes.find(dtype); found != sizes.end()) return found->second;
  std::vector<std::string> names;
  names.reserve(sizes.size());
  for (const auto& known : sizes) names.push_back(known.first);
  throw InputError(fmt::format("unknown dtype {}; {}", quote(dtype), suggest(dtype, names)));
}

// The formats below a byte are packed, and the container allows no padding after them.
uint64_t packed_bytes(const std::string& dtype, int64_t elements) {
  const uint64_t bits = static_cast<uint64_t>(elements) * element_bits(dtype);
  if (bits % 8 != 0)
    throw InputError(fmt::format("{} of {} cannot be stored in whole bytes",
                                 counted(elements, "element"), dtype));
  return bits / 8;
}

StoredTensor parse_entry(const Json& entry, uint64_t data_start) {
  if (!entry.contains("dtype") || !entry["dtype"].is_string())
    throw InputError("it has no 'dtype'");
  StoredTensor tensor{entry["dtype"].get<std::string>(), counts_at(entry, "shape")};
  tensor.bytes = packed_bytes(tensor.dtype, element_count(tensor.shape));
  const std::vector<int64_t> range = counts_at(entry, "data_offsets");
  if (range.size() != 2 || range[1] - range[0] != static_cast<int64_t>(tensor.bytes)) {
    throw InputError(fmt::format("'data_offsets' must span the {} bytes of {} {}", tensor.bytes,
                                 to_text(tensor.shape), tensor.dtype));
  }
  tensor.offset = data_start + static_cast<uint64_t>(range[0]);
  return tensor;
}

Metadata parse_metadata(const Json& entry) {
  if (entry.is_null()) return {};
  if (!entry.is_object() ||
      !std::all_of(entry.begin(), entry.end(), [](const Json& item) { return item.is_string(); })) {
    throw InputError("it must map names to strings");
  }
  return entry.get<Metadata>();
}

std::string read_header(const InputFile& file, const std::string& origin) {
  uint64_t length = 0;
  if (file.size() >= sizeof length) file.read(0, std::as_writable_bytes(std::span(&length, 1)));
  if (length == 0 || length > kMaxHeaderBytes || length > file.size() - sizeof length) {
    throw InputError(origin +
                     ": not a safetensors file, or cut short within its header. A Git LFS pointer "
                     "needs git lfs pull, and a pickle must be converted");
  }
  std::string header(length, ' ');
  file.read(sizeof length, std::as_writable_bytes(std::span(header)));
  return header;
}

void require_exact_cover(const std::map<std::string, StoredTensor>& tensors, uint64_t data_start,
                         uint64_t file_size, const std::string& origin) {
  std::vector<std::tuple<uint64_t, uint64_t, std::string_view>> extents;
  extents.reserve(tensors.size());
  for (const auto& [name, tensor] : tensors)
    extents.emplace_back(tensor.offset, tensor.bytes, name);
  std::sort(extents.begin(), extents.end());
  uint64_t end = data_start;
  for (const auto& [offset, bytes, name] : extents) {
    if (offset != end) {
      throw InputError(
          fmt::format("{}: tensor {} overlaps another, or leaves a gap", origin, quote(name)));
    }
    end += bytes;
    if (end > file_size) {
      throw InputError(
          fmt::format("{}: the file is cut short within tensor {}", origin, quote(name)));
    }
  }
  if (end != file_size) {
    throw InputError(fmt::format("{}: {} bytes follow the last tensor", origin, file_size - end));
  }
}

}  // namespace

std::optional<DType> StoredTensor::float_dtype() const {
  for (const DType known : {DType::fp32, DType::bf16, DType::fp16}) {
    if (dtype == safetensors_name(known)) return known;
  }
  return std::nullopt;
}

uint64_t element_bytes(const std::string& dtype) { return packed_bytes(dtype, 1); }

std::string safetensors_name(DType dtype) { return std::string(traits(dtype).safetensors); }

SafetensorsReader::SafetensorsReader(const std::filesystem::path& path) : file_(path) {
  const std::string origin = printable(path.string());
  const std::string text = read_header(file_, origin);
  const uint64_t data_start = sizeof(uint64_t) + text.size();
  const Json header = parse_json_object(text, origin);
  for (auto entry = header.begin(); entry != header.end(); ++entry) {
    try {
      if (entry.key() == kMetadataKey) {
        metadata_ = parse_metadata(*entry);
      } else {
        tensors_.emplace(entry.key(), parse_entry(*entry, data_start));
      }
    } catch (const InputError& error) {
      throw InputError(fmt::format("{}: key {}: {}", origin, quote(entry.key()), error.what()));
    }
  }
  require_exact_cover(tensors_, data_start, file_.size(), origin);
}

void SafetensorsReader::read_floats(const StoredTensor& tensor, int64_t begin,
                                    std::span<float> values) const {
  if (tensor.dtype == "F64") {
    std::vector<double> wide(values.size());
    file_.read(tensor.offset + static_cast<uint64_t>(begin) * sizeof(double),
               std::as_writable_bytes(std::span(wide)));
    std::transform(wide.begin(), wide.end(), values.begin(),
                   [](double value) { return static_cast<float>(value); });
    return;
  }
  const DType dtype = tensor.float_dtype().value();
  std::vector<std::byte> codes(byte_size(dtype, std::ssize(values)));
  file_.read(tensor.offset + byte_size(dtype, begin), codes);
  unpack(dtype, codes.data(), values);
}

SafetensorsWriter::SafetensorsWriter(const std::filesystem::path& path,
                                     const std::vector<Entry>& entries, const Metadata& metadata)
    : file_(path), places_(entries.size()) {
  // Widest first, so that every tensor is aligned for readers that map the file.
  std::vector<size_t> order(entries.size());
  std::iota(order.begin(), order.end(), 0);
  std::stable_sort(order.begin(), order.end(), [&](size_t a, size_t b) {
    return element_bytes(entries[a].dtype) > element_bytes(entries[b].dtype);
  });
  Json header{{kMetadataKey, metadata}};
  uint64_t end = 0;
  for (const size_t index : order) {
    const Entry& entry = entries[index];
    places_[index] = {entry.dtype, entry.shape, end};
    end += element_bytes(entry.dtype) * static_cast<uint64_t>(element_count(entry.shape));
    header[entry.name] = {{"dtype", entry.dtype},
                          {"shape", entry.shape},
                          {"data_offsets", {places_[index].offset, end}}};
  }
  std::string text = to_json_text(header);
  text.resize((text.size() + 7) / 8 * 8, ' ');
  const uint64_t length = text.size();
  file_.write(0, std::as_bytes(std::span(&length, 1)));
  file_.write(sizeof length, std::as_bytes(std::span(text)));
  for (StoredTensor& place : places_) place.offset += sizeof length + length;
}

void SafetensorsWriter::write_floats(size_t entry, int64_t begin, std::span<const float> values) {
  const DType dtype = places_.at(entry).float_dtype().value();
  std::vector<std::byte> codes(byte_size(dtype, std::ssize(values)));
  pack_exact(dtype, values, codes.data());
  write_bytes(entry, byte_size(dtype, begin), codes);
}

}  // namespace optbench
