// Sums over a group of ranks, in a fixed order or in the communicator's own.
#pragma once

#include <span>

#include "lib/optim/distributed/rank_buffers.h"

namespace optbench::optim {

class GroupSum {
 public:
  struct Values {
    std::byte* data;
    DType dtype;
    int64_t length;
  };

  explicit GroupSum(const RankBuffers& rank);

  // Both collectives work in place, and need a length that the group's size divides.
  void reduce_scatter(comm::Communicator& group, const char* what, const Values& values);
  void all_reduce(comm::Communicator& group, const char* what, const Values& values);
  // Sums each member's slice of a buffer into that member, in the fixed order.
  void reduce_slices(comm::Communicator& group, const char* what, std::byte* buffer, DType dtype,
                     std::span<const Range> slices);
  // All-reduces many short arrays of any length, packed together so that they share collectives.
  void all_reduce_packed(comm::Communicator& group, const char* what,
                         std::span<const Values> arrays);

 private:
  void all_reduce_alike(comm::Communicator& group, const char* what, DType dtype,
                        std::span<const Values> arrays);

  backend::Backend& backend_;
  const DistributedOptions& options_;
  Memory inbox_;
  Memory packed_;
};

// An all-gather of slices that differ in length: gives every member each member's slice.
void gather_slices(comm::Communicator& group, const char* what, std::byte* buffer, DType dtype,
                   std::span<const Range> slices, const DistributedOptions& options);

}  // namespace optbench::optim
