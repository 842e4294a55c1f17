#pragma once

#include "lib/backend/backend.h"
#include "lib/comm/communicator.h"

namespace optbench::comm {

// The size of the host buffer through which a staged collective moves its data.
inline constexpr size_t kStagingBytes = size_t{16} << 20;
// The most that a round of a collective in host memory moves for each rank. What one round receives
// is then still in the cache when it is added or copied on.
inline constexpr size_t kHostRoundBytes = size_t{1} << 20;

// Adapts `group` to buffers of any size in a back end's memory. A group that takes host memory is
// wrapped to copy them through the host, a part at a time; any other is returned unchanged. The
// back ends of all its ranks must be of one kind.
Group for_backend(Group group, std::shared_ptr<backend::Backend> backend,
                  size_t staging_bytes = kStagingBytes);

}  // namespace optbench::comm
