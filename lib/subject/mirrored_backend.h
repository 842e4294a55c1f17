// Checks read and write state in small slices, and each copy to or from a GPU costs a round trip.
// The wrapper here mirrors the windows of GPU memory that are in use in pinned host memory.
#pragma once

#include <cstddef>
#include <memory>

#include "lib/backend/backend.h"
#include "lib/comm/communicator.h"

namespace optbench::subject {

// A copy of this size takes over ten times as long as a round trip on PCIe 5.
inline constexpr size_t kWindowBytes = size_t{4} << 20;
inline constexpr size_t kMostWindows = 128;
// The most host memory that the windows of one back end take.
inline constexpr size_t kMirrorBytes = kMostWindows * kWindowBytes;

// A window is downloaded at its first read, and what was written to it is uploaded before the
// device's next work. Returns `device` itself if its memory is the host's, or for a sanitizer
// (backend::separates_arrays), which would report the download of bytes that nothing wrote.
std::shared_ptr<backend::Backend> with_host_mirrors(std::shared_ptr<backend::Backend> device,
                                                    size_t window_bytes = kWindowBytes);

// Adapts `group` to buffers of a back end from with_host_mirrors. Its collectives work on the
// device's own memory, so each closes the windows first.
comm::Group past_host_mirrors(comm::Group group, const std::shared_ptr<backend::Backend>& mirrored);

}  // namespace optbench::subject
