#include "lib/core/host/installation.h"

#include <dlfcn.h>
#include <sys/auxv.h>

namespace optbench {
namespace {

std::filesystem::path file_holding(const void* address) {
  Dl_info object{};
  dladdr(address, &object);
  std::error_code ignored;
  return std::filesystem::weakly_canonical(object.dli_fname == nullptr ? "" : object.dli_fname,
                                           ignored);
}

}  // namespace

std::filesystem::path library_file() {
  return file_holding(reinterpret_cast<const void*>(&file_holding));
}

std::filesystem::path program_file() {
  // With no interpreter beside it, the kernel started the loader, which then mapped the program.
  if (getauxval(AT_BASE) != 0) return "/proc/self/exe";
  return file_holding(reinterpret_cast<const void*>(getauxval(AT_PHDR)));  // NOLINT(*-int-to-ptr)
}

}  // namespace optbench
