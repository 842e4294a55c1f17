#pragma once

#include "lib/backend/backend.h"
#include "lib/comm/communicator.h"

namespace optbench::comm {

// The most that one staged call moves through the host at a time.
inline constexpr size_t kStagingBytes = size_t{16} << 20;

// The group, for buffers of any size in a back end's memory. One that takes host memory is given
// them through a staging buffer, a bounded part at a time; any other is returned as it is.
Group for_backend(Group group, std::shared_ptr<backend::Backend> backend,
                  size_t staging_bytes = kStagingBytes);

}  // namespace optbench::comm
