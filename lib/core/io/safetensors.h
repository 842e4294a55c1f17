// The safetensors container: a JSON header, then each tensor's bytes, with no gaps.
#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "lib/core/dtype.h"
#include "lib/core/io/file.h"
#include "lib/core/shape.h"

namespace optbench {

using Metadata = std::map<std::string, std::string>;

inline constexpr uint64_t kMaxHeaderBytes = 100'000'000;  // the format's own limit

struct StoredTensor {
  std::string dtype;  // the container's own name, such as F32 or I64
  Shape shape;
  uint64_t offset = 0;  // from the start of the file
  uint64_t bytes = 0;

  // The DType of an F32, BF16 or F16 tensor; none for any other.
  std::optional<DType> float_dtype() const;
};

std::string safetensors_name(DType dtype);
// The size of one element. Throws InputError for a dtype that safetensors does not define.
uint64_t element_bytes(const std::string& dtype);

// Checks the whole header on opening; every failure is an InputError that names the file.
class SafetensorsReader {
 public:
  explicit SafetensorsReader(const std::filesystem::path& path);

  const std::filesystem::path& path() const { return file_.path(); }
  const Metadata& metadata() const { return metadata_; }
  const std::map<std::string, StoredTensor>& tensors() const { return tensors_; }

  // Reads elements from index `begin` on. The tensor must have a float_dtype(), or be F64, which is
  // rounded to nearest.
  void read_floats(const StoredTensor& tensor, int64_t begin, std::span<float> values) const;
  void read_bytes(const StoredTensor& tensor, uint64_t offset, std::span<std::byte> bytes) const {
    file_.read(tensor.offset + offset, bytes);
  }

 private:
  InputFile file_;
  Metadata metadata_;
  std::map<std::string, StoredTensor> tensors_;
};

// Takes the tensors' pieces in any order, from any thread. The file appears only once the caller
// calls file().create() or file().replace().
class SafetensorsWriter {
 public:
  struct Entry {
    std::string name;
    std::string dtype;  // such as F32 or I64
    Shape shape;
  };

  SafetensorsWriter(const std::filesystem::path& path, const std::vector<Entry>& entries,
                    const Metadata& metadata);

  // The entry's dtype must hold `values` exactly.
  void write_floats(size_t entry, int64_t begin, std::span<const float> values);
  void write_bytes(size_t entry, uint64_t offset, std::span<const std::byte> bytes) {
    file_.write(places_.at(entry).offset + offset, bytes);
  }
  AtomicFile& file() { return file_; }

 private:
  AtomicFile file_;
  std::vector<StoredTensor> places_;
};

}  // namespace optbench
