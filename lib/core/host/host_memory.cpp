#include "lib/core/host/host_memory.h"

#include <sys/mman.h>

#include <atomic>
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
  // Arrays that lie a large power of two apart evict each other from L1, which can halve the speed.
  static std::atomic<size_t> count = 0;
  const size_t offset = count++ % 16 * 5120;
  const size_t mapped = bytes + offset;
  void* pages = mapped < bytes ? MAP_FAILED
                               : mmap(nullptr, mapped, PROT_READ | PROT_WRITE,
                                      MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (pages == MAP_FAILED) {
    throw ResourceError("cannot allocate " + with_byte_unit(static_cast<double>(bytes)));
  }
  madvise(pages, mapped, MADV_HUGEPAGE);
  return {static_cast<std::byte*>(pages) + offset,
          [pages, mapped](void*) { munmap(pages, mapped); }};
}

}  // namespace optbench
