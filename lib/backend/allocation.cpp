#include "lib/backend/allocation.h"

#include <algorithm>
#include <cstdlib>
#include <string_view>

namespace optbench::backend {
namespace {

// A CPU's allocations are zeros already, and clearing them would touch every page on one thread.
bool needs_clearing(const Backend& backend) { return backend.free_device_bytes().has_value(); }

AllocatedArrays allocate_separately(Backend& backend, std::span<const ArrayRequest> arrays) {
  const auto owners = std::make_shared<std::vector<Memory>>();
  AllocatedArrays allocated{Memory(owners, nullptr), {}};
  for (const ArrayRequest& array : arrays) {
    std::byte* start = owners->emplace_back(backend.allocate(array.bytes)).get();
    if (array.needs_zeros) backend.clear(start, array.bytes);
    allocated.starts.push_back(start);
  }
  return allocated;
}

}  // namespace

Memory allocate_zeros(Backend& backend, size_t bytes) {
  Memory memory = backend.allocate(bytes);
  if (needs_clearing(backend)) backend.clear(memory.get(), bytes);
  return memory;
}

bool separates_arrays() {
  const char* value = std::getenv("OPTBENCH_SEPARATE_ARRAYS");
  return value != nullptr && std::string_view(value) == "1";
}

AllocatedArrays allocate_arrays(Backend& backend, std::span<const ArrayRequest> arrays) {
  if (separates_arrays()) return allocate_separately(backend, arrays);
  size_t total = 0;
  for (const ArrayRequest& array : arrays) total += array.room;
  AllocatedArrays allocated{backend.allocate(total), {}};
  std::byte* next = allocated.owner.get();
  // One clear, from the first array that needs zeros on, since there may be 100,000 arrays.
  std::byte* const end = next + total;
  std::byte* zeros = end;
  for (const ArrayRequest& array : arrays) {
    if (array.needs_zeros) zeros = std::min(zeros, next);
    allocated.starts.push_back(next);
    next += array.room;
  }
  if (needs_clearing(backend)) backend.clear(zeros, static_cast<size_t>(end - zeros));
  return allocated;
}

}  // namespace optbench::backend
