#pragma once

#include <cstddef>
#include <memory>

#include "lib/backend/backend.h"

namespace optbench::subject {

// The most host memory that the mirrors of one back end take.
inline constexpr size_t kMirrorBytes = size_t{512} << 20;

// Checks read state in small slices, and each copy from a GPU costs a round trip. This wrapper
// keeps a host copy of each allocation that fits, so that it is transferred once between launches.
std::shared_ptr<backend::Backend> with_host_mirrors(std::shared_ptr<backend::Backend> device);

}  // namespace optbench::subject
