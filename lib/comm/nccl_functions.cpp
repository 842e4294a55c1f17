#include "lib/comm/nccl_functions.h"

#include <dlfcn.h>
#include <fmt/format.h>

#include <cstdlib>
#include <string>

#include "lib/core/errors.h"

namespace optbench::comm {
namespace {

// The first version with ncclCommSplit.
constexpr int kOldestVersion = NCCL_VERSION(2, 18, 0);

void* open_library() {
  const char* named = std::getenv("OPTBENCH_NCCL");
  if (named != nullptr && *named != 0) {
    if (void* library = dlopen(named, RTLD_NOW)) return library;
    throw ResourceError(fmt::format("OPTBENCH_NCCL cannot be loaded: {}", dlerror()));
  }
  if (void* library = dlopen("libnccl.so.2", RTLD_NOW)) return library;
  const std::string cause = dlerror();
  if (void* library = dlopen(OPTBENCH_NCCL_FOLDER "/libnccl.so.2", RTLD_NOW)) return library;
  throw ResourceError(cause + "; put it on the library path, or its path in OPTBENCH_NCCL");
}

NcclFunctions load() {
  void* library = open_library();
  const auto find = [&](const char* name) {
    void* address = dlsym(library, name);
    if (address == nullptr)
      throw ResourceError(fmt::format("NCCL lacks {}; 2.18 or later is needed", name));
    return address;
  };
  NcclFunctions functions;
#define OPTBENCH_FIND(name) \
  functions.name = reinterpret_cast<decltype(functions.name)>(find(#name));
  OPTBENCH_NCCL_FUNCTIONS(OPTBENCH_FIND)
#undef OPTBENCH_FIND
  int version = 0;
  if (functions.ncclGetVersion(&version) != ncclSuccess || version < kOldestVersion)
    throw ResourceError(fmt::format("NCCL has version code {}; 2.18 or later is needed", version));
  return functions;
}

}  // namespace

const NcclFunctions& nccl_functions() {
  static const NcclFunctions functions = load();
  return functions;
}

}  // namespace optbench::comm
