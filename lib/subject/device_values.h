// Copies fp32 values to and from an array in a back end's memory, from element `begin` on.
#pragma once

#include <memory>
#include <span>

#include "lib/backend/backend.h"
#include "lib/core/dtype.h"

namespace optbench::subject {

// `dtype` must hold the values exactly.
inline void upload_values(backend::Backend& backend, DType dtype, void* array, int64_t begin,
                          std::span<const float> values) {
  const size_t bytes = byte_size(dtype, std::ssize(values));
  std::byte* first = static_cast<std::byte*>(array) + byte_size(dtype, begin);
  if (dtype == DType::fp32) return backend.upload(values.data(), bytes, first);
  const auto codes = std::make_unique_for_overwrite<std::byte[]>(bytes);
  pack_exact(dtype, values, codes.get());
  backend.upload(codes.get(), bytes, first);
}

inline void download_values(backend::Backend& backend, DType dtype, const void* array,
                            int64_t begin, std::span<float> values) {
  const size_t bytes = byte_size(dtype, std::ssize(values));
  const std::byte* first = static_cast<const std::byte*>(array) + byte_size(dtype, begin);
  if (dtype == DType::fp32) return backend.download(first, bytes, values.data());
  const auto codes = std::make_unique_for_overwrite<std::byte[]>(bytes);
  backend.download(first, bytes, codes.get());
  unpack(dtype, codes.get(), values);
}

}  // namespace optbench::subject
