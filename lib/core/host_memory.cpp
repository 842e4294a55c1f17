#include "lib/core/host_memory.h"

#include <sys/mman.h>

#include <cstring>
#include <new>

#include "lib/core/errors.h"
#include "lib/core/text.h"

namespace optbench {

Memory allocate_host(size_t bytes) {
  constexpr size_t kHugePage = size_t{2} << 20;
  if (bytes < 2 * kHugePage) {
    static constexpr std::align_val_t kAlignment{64};
    void* small = std::memset(::operator new(bytes, kAlignment), 0, bytes);
    return {static_cast<std::byte*>(small),
            [](void* data) { ::operator delete(data, kAlignment); }};
  }
  void* pages = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (pages == MAP_FAILED) {
    throw ResourceError("cannot allocate " + with_byte_unit(static_cast<double>(bytes)));
  }
  madvise(pages, bytes, MADV_HUGEPAGE);
  return {static_cast<std::byte*>(pages), [bytes](void* data) { munmap(data, bytes); }};
}

}  // namespace optbench
