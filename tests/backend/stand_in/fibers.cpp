#include "tests/backend/stand_in/fibers.h"

#include <cuda_runtime.h>
#include <ucontext.h>

#include <algorithm>
#include <array>
#include <cstdio>
#include <cstdlib>
#include <memory>
#include <numeric>
#include <optional>
#include <random>
#include <set>
#include <utility>

namespace optbench::stand_in {
namespace {

constexpr uint32_t kWarp = 32;
constexpr uint32_t kMaxThreads = 1024;
constexpr size_t kSectorBytes = 32;
constexpr size_t kStackBytes = 32 << 10;

[[noreturn]] void die(const char* message) {
  std::fprintf(stderr, "CUDA stand-in: %s\n", message);
  std::abort();
}

struct Barrier {
  uint32_t arrived = 0;
  uint64_t passes = 0;
};

struct Fiber {
  ucontext_t context{};
  std::unique_ptr<std::byte[]> stack;
  bool finished = false;
  const Barrier* barrier = nullptr;  // that it waits at
  uint64_t pass = 0;                 // of that barrier
  uint32_t accesses = 0;
};

struct Warp {
  Barrier barrier;
  // Two sets, so that a lane can offer its next value while another still reads the last.
  std::array<std::array<uint64_t, kWarp>, 2> offered{};
  std::set<std::pair<uint32_t, uintptr_t>> sectors;  // each with the access that touched it
};

struct Block {
  const std::function<void()>* thread = nullptr;
  uint32_t size = 0;
  std::vector<uint32_t> unstarted;
  ucontext_t scheduler{};
  Barrier barrier;
  std::array<Warp, kMaxThreads / kWarp> warps;
  std::array<Fiber, kMaxThreads> fibers;
  std::optional<size_t> sectors;  // of the blocks so far, while they are counted
};

Block& block() {
  static Block running;
  return running;
}

// A switch of stacks takes a system call, so a thread that ends hands its stack to the next.
void fiber_main() {
  while (!block().unstarted.empty()) {
    threadIdx.x = block().unstarted.back();
    block().unstarted.pop_back();
    (*block().thread)();
    block().fibers.at(threadIdx.x).finished = true;
  }
}

void wait_at(Barrier& barrier, uint32_t members) {
  if (++barrier.arrived == members) {
    barrier.arrived = 0;
    ++barrier.passes;
    return;
  }
  Fiber& fiber = block().fibers.at(threadIdx.x);
  fiber.barrier = &barrier;
  fiber.pass = barrier.passes;
  swapcontext(&fiber.context, &block().scheduler);
}

std::vector<uint32_t> shuffled(uint32_t count) {
  static std::minstd_rand generator;  // NOLINT(cert-msc32-c,cert-msc51-cpp): a failure must repeat
  std::vector<uint32_t> order(count);
  std::iota(order.begin(), order.end(), 0);
  std::shuffle(order.begin(), order.end(), generator);
  return order;
}

void prepare(Fiber& fiber) {
  if (!fiber.stack) {
    fiber.stack = std::make_unique<std::byte[]>(kStackBytes);
    getcontext(&fiber.context);
  }
  fiber.finished = false;
  fiber.accesses = 0;
  fiber.barrier = nullptr;
}

// Returns when a thread on this fiber's stack waits, or when no thread is left to start.
void start(Fiber& fiber) {
  fiber.context.uc_stack = {fiber.stack.get(), 0, kStackBytes};
  fiber.context.uc_link = &block().scheduler;
  makecontext(&fiber.context, &fiber_main, 0);
  // AddressSanitizer would otherwise forget this stack's red zones at every switch.
  fiber.context.uc_stack = {};
  swapcontext(&block().scheduler, &fiber.context);
}

void run_block() {
  std::vector<uint32_t> unfinished = shuffled(block().size);
  for (const uint32_t index : unfinished) prepare(block().fibers.at(index));
  block().unstarted = unfinished;
  while (!block().unstarted.empty()) start(block().fibers.at(block().unstarted.back()));
  std::erase_if(unfinished, [](uint32_t index) { return block().fibers.at(index).finished; });
  while (!unfinished.empty()) {
    bool progressed = false;
    for (const uint32_t index : unfinished) {
      Fiber& fiber = block().fibers.at(index);
      if (fiber.barrier != nullptr && fiber.barrier->passes == fiber.pass) continue;
      fiber.barrier = nullptr;
      threadIdx.x = index;
      swapcontext(&block().scheduler, &fiber.context);
      progressed = true;
    }
    if (!progressed) die("some threads wait at a barrier or shuffle that others never reach");
    std::erase_if(unfinished, [](uint32_t index) { return block().fibers.at(index).finished; });
  }
  if (std::optional<size_t>& sectors = block().sectors) {
    for (Warp& warp : block().warps) *sectors += std::exchange(warp.sectors, {}).size();
  }
}

}  // namespace

void run_grid(uint32_t blocks, uint32_t threads, const std::function<void()>& thread) {
  gridDim.x = blocks;
  block().thread = &thread;
  block().size = threads;
  for (const uint32_t index : shuffled(blocks)) {
    blockIdx.x = index;
    run_block();
  }
  block().thread = nullptr;
}

void sync_block() { wait_at(block().barrier, block().size); }

const std::array<uint64_t, kWarp>& share_in_warp(uint32_t mask, uint64_t value) {
  if (mask != 0xFFFFFFFF) die("only shuffles of a whole warp are modelled");
  const uint32_t lane = threadIdx.x % kWarp;
  Warp& warp = block().warps.at(threadIdx.x / kWarp);
  std::array<uint64_t, kWarp>& offered = warp.offered.at(warp.barrier.passes % 2);
  offered.at(lane) = value;
  wait_at(warp.barrier, kWarp);
  return offered;
}

void note_access(const void* address, size_t bytes) {
  if (!block().sectors) return;
  const uint32_t access = block().fibers.at(threadIdx.x).accesses++;
  const auto first = reinterpret_cast<uintptr_t>(address);
  for (const uintptr_t byte : {first, first + bytes - 1})
    block().warps.at(threadIdx.x / kWarp).sectors.emplace(access, byte / kSectorBytes);
}

size_t sector_bytes_of(const std::function<void()>& work) {
  block().sectors = 0;
  work();
  cudaStreamSynchronize(nullptr);
  return std::exchange(block().sectors, std::nullopt).value_or(0) * kSectorBytes;
}

}  // namespace optbench::stand_in
