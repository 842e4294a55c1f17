#pragma once

#include <cstdint>
#include <functional>

namespace optbench::stand_in {

// Runs `thread` as each thread of each block. Blocks, and threads between two barriers, run in a
// shuffled order. Aborts if threads wait for one that will never come.
void run_grid(uint32_t blocks, uint32_t threads, const std::function<void()>& thread);

}  // namespace optbench::stand_in
