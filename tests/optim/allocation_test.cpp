// A program of its own, since it replaces operator new.
#include <gtest/gtest.h>

#include <atomic>
#include <cstdlib>
#include <new>

#include "lib/backend/cpu_backend.h"
#include "lib/optim/optimizer.h"

namespace {

std::atomic<size_t> allocated_bytes = 0;

}  // namespace

void* operator new(size_t bytes) {
  allocated_bytes += bytes + 1;
  if (void* data = std::malloc(bytes + 1)) return data;
  throw std::bad_alloc();
}

void* operator new(size_t bytes, std::align_val_t alignment) {
  allocated_bytes += bytes + 1;
  void* data = nullptr;
  if (posix_memalign(&data, static_cast<size_t>(alignment), bytes + 1) == 0) return data;
  throw std::bad_alloc();
}

void operator delete(void* data) noexcept { std::free(data); }
void operator delete(void* data, size_t /*bytes*/) noexcept { std::free(data); }
void operator delete(void* data, std::align_val_t /*alignment*/) noexcept { std::free(data); }

namespace optbench::test {
namespace {

TEST(AStep, AllocatesNothingAndItsTablesAreUnderAHundredthOfTheState) {
  constexpr int64_t kSide = 768;
  constexpr int64_t kLength = kSide * kSide;
  constexpr DType kF8 = DType::fp8;
  const auto backend = backend::make_cpu_backend({.threads = 2, .isa = ""});
  for (const DType dtype : {DType::bf16, kF8}) {
    for (const StateFormats& formats :
         {StateFormats{},
          {MasterFormat::fp32, kF8, kF8, 32},
          {MasterFormat::fp16, kF8, kF8, kPerTensor, Rounding::stochastic}}) {
      std::vector<Memory> memories;
      const auto array = [&] {
        return memories.emplace_back(backend->allocate(2 * kLength)).get();
      };
      std::vector<optim::Parameter> parameters;
      for (const char* name : {"a", "b", "c", "d"})
        parameters.push_back(
            {name, {kSide, kSide}, dtype, array(), DType::bf16, array(), 0, array()});
      optim::Optimizer optimizer(
          backend, parameters, {{}},
          {formats, {.max_grad_norm = 1}, {.scaling = Fp8Scaling::tensorwise}});
      // A chain of one has the same tables, and shares the state.
      size_t before = allocated_bytes;
      const optim::Optimizer tables = optim::Optimizer::chain({&optimizer}, {});
      EXPECT_GT(allocated_bytes - before, 0);
      EXPECT_LT(allocated_bytes - before, optimizer.state_bytes() / 100);

      before = allocated_bytes;
      const bool success = optimizer.step().success && optimizer.step().success;
      EXPECT_EQ(allocated_bytes - before, 0);
      EXPECT_TRUE(success);
    }
  }
}

}  // namespace
}  // namespace optbench::test
