// Reads arrays of checkpoints side by side, a window at a time, so that memory does not grow with
// their size or their number.
#pragma once

#include <functional>

#include "lib/core/host/thread_pool.h"
#include "lib/step/checkpoint/checkpoint.h"

namespace optbench::subject {

struct Lane {
  Checkpoint* checkpoint = nullptr;
  const SavedArray* array = nullptr;
};

// Arrays whose elements go together. They are read as far as the shortest reaches.
using Bundle = std::vector<Lane>;

// The same elements of each of a bundle's arrays. `first` is a multiple of every block's length.
struct Stretch {
  size_t bundle = 0;
  int64_t first = 0;
  std::vector<std::span<const float>> lanes;
};

// Hands out the stretches of each window, in the order of the bundles and of their elements.
void for_each_window(std::span<const Bundle> bundles, ThreadPool& pool,
                     const std::function<void(std::span<const Stretch>)>& visit);

// One result for each bundle. `measure` gives that of a stretch, on any thread, and Result::add
// joins them in order, so the outcome does not depend on the number of threads.
template <class Measure, class Result = std::invoke_result_t<Measure, const Stretch&>>
std::vector<Result> measure_bundles(std::span<const Bundle> bundles, ThreadPool& pool,
                                    const Measure& measure) {
  std::vector<Result> totals(bundles.size());
  for_each_window(bundles, pool, [&](std::span<const Stretch> stretches) {
    std::vector<Result> parts(stretches.size());
    pool.for_each(parts.size(),
                  [&](size_t index, size_t) { parts[index] = measure(stretches[index]); });
    for (size_t index = 0; index < parts.size(); ++index)
      totals[stretches[index].bundle].add(parts[index]);
  });
  return totals;
}

}  // namespace optbench::subject
