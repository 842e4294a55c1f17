#include "lib/core/host/thread_pool.h"

#include <fmt/format.h>

#include <chrono>
#include <system_error>
#include <utility>

#include "lib/core/errors.h"
#include "lib/core/host/ieee_mode.h"

namespace optbench {
namespace {

// Waking a sleeping thread takes about as long as a step of a small model.
template <class Condition>
void watch_briefly(Condition holds) {
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::microseconds(50);
  while (!holds() && std::chrono::steady_clock::now() < deadline) std::this_thread::yield();
}

}  // namespace

ThreadPool::ThreadPool(int threads) {
  try {
    for (size_t thread = 1; std::cmp_less(thread, threads); ++thread) {
      helpers_.emplace_back([this, thread] { serve(thread); });
    }
  } catch (const std::system_error& error) {
    stop();
    throw ResourceError(fmt::format("cannot start {} threads: {}", threads, error.what()));
  }
}

ThreadPool::~ThreadPool() { stop(); }

void ThreadPool::stop() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
    ++generation_;
  }
  posted_.notify_all();
  for (std::thread& helper : helpers_) helper.join();
}

void ThreadPool::run(const Job& job) {
  const std::lock_guard turn(one_job_);
  const IeeeMode ieee;
  if (job.count <= 1 || helpers_.empty()) {
    for (size_t index = 0; index < job.count; ++index) job.call(job.context, index, 0);
    return;
  }
  {
    const std::lock_guard lock(mutex_);
    job_ = job;
    next_ = 0;
    ++generation_;
  }
  posted_.notify_all();
  take_tasks(job, 0);
  watch_briefly([this] { return busy_ == 0; });
  std::unique_lock lock(mutex_);
  drained_.wait(lock, [this] { return busy_ == 0; });
  job_ = {};  // for helpers that wake only now
  if (failure_) std::rethrow_exception(std::exchange(failure_, nullptr));
}

void ThreadPool::take_tasks(const Job& job, size_t thread) {
  try {
    for (size_t index = next_++; index < job.count; index = next_++) {
      job.call(job.context, index, thread);
    }
  } catch (...) {
    next_ = job.count;
    const std::lock_guard lock(mutex_);
    if (!failure_) failure_ = std::current_exception();
  }
}

void ThreadPool::serve(size_t thread) {
  const IeeeMode ieee;
  for (uint64_t seen = 0;;) {
    const auto posted = [&] { return generation_ != seen; };
    watch_briefly(posted);
    std::unique_lock lock(mutex_);
    posted_.wait(lock, posted);
    seen = generation_;
    if (stopping_) return;
    if (job_.count == 0) continue;
    const Job job = job_;
    ++busy_;
    lock.unlock();
    take_tasks(job, thread);
    lock.lock();
    if (--busy_ == 0) drained_.notify_one();
  }
}

}  // namespace optbench
