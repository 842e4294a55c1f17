// How fast a device's memory can be, and how to make its caches cold.
#pragma once

#include <memory>

#include "lib/backend/backend.h"
#include "lib/bench/traffic.h"
#include "lib/core/host/thread_pool.h"

namespace optbench::bench {

// The most that a Roofline allocates, unless eight times the caches is more.
inline constexpr size_t kRooflineBytes = size_t{1} << 30;

// Times the least memory traffic that a step needs. One Roofline serves all the cases on a device.
class Roofline {
 public:
  // `most_bytes` is the most that one of those cases moves in a step.
  Roofline(std::shared_ptr<backend::Backend> backend, double most_bytes);

  // Whether a step of that traffic would find much of its data in the caches.
  bool needs_flush(const Traffic& traffic) const;
  void flush_caches();
  // Keeps a GPU busy for kHeadStartSeconds, so that the host can queue a step meanwhile.
  void delay_device();

  // A CPU walks the same streams on the pool's threads; a GPU copies half as many bytes as are
  // moved. What does not fit its memory is timed in part, and scaled.
  double seconds_for(const Traffic& traffic, ThreadPool& pool);

 private:
  void copy_spare_memory();
  double seconds_of_pass(const Pass& pass, int64_t elements, ThreadPool& pool);

  std::shared_ptr<backend::Backend> backend_;
  bool is_gpu_;
  size_t flush_bytes_;
  size_t bytes_;
  Memory memory_;
  ThreadPool all_cores_;
  int delay_copies_ = 0;  // how many calls of copy_spare_memory make a head start
};

}  // namespace optbench::bench
