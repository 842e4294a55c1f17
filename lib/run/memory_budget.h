// Fits a case to the memory that is free, or refuses it, before it allocates.
#pragma once

#include <cstdint>
#include <optional>

#include "lib/suite/case.h"

namespace optbench::run {

struct FreeMemory {
  uint64_t host = 0;
  std::optional<uint64_t> device;  // empty where the subject uses the host's
  // How many of a case's ranks share the host's memory, and the device's.
  int ranks_on_host = 1;
  int ranks_on_device = 1;
};

// Whether the case can be checked and then timed, with room left for the roofline.
bool has_room_to_time(const suite::Case& test, FreeMemory free);

// The most copies that the case has room for; with --low-memory, none. If it cannot fit even with
// the fewest that it can do with, throws ResourceError with its size and what would make it fit.
subject::Copies copies_that_fit(const suite::Case& test, const FreeMemory& free);

}  // namespace optbench::run
