#pragma once

#include <atomic>
#include <condition_variable>
#include <cstddef>
#include <cstdint>
#include <exception>
#include <mutex>
#include <thread>
#include <vector>

namespace optbench {

// Runs numbered tasks on the calling thread and a fixed set of helpers, without allocating. Tasks
// see the default floating-point environment, even where the caller flushes subnormals.
class ThreadPool {
 public:
  explicit ThreadPool(int threads);
  ThreadPool(const ThreadPool&) = delete;
  ThreadPool& operator=(const ThreadPool&) = delete;
  ~ThreadPool();

  int threads() const { return static_cast<int>(helpers_.size()) + 1; }

  // Calls task(index, thread) for each index below `count`, with thread < threads(). If a task
  // throws, the rest are dropped and the exception is rethrown here. A task must not use its pool.
  template <class Task>
  void for_each(size_t count, const Task& task) {
    run({count, &task, [](const void* context, size_t index, size_t thread) {
           (*static_cast<const Task*>(context))(index, thread);
         }});
  }

 private:
  struct Job {
    size_t count = 0;
    const void* context = nullptr;
    void (*call)(const void*, size_t, size_t) = nullptr;
  };

  void run(const Job& job);
  void take_tasks(const Job& job, size_t thread);
  void serve(size_t thread);
  void stop();

  std::mutex one_job_;
  std::mutex mutex_;
  std::condition_variable posted_;
  std::condition_variable drained_;
  Job job_;
  std::exception_ptr failure_;
  bool stopping_ = false;
  // Written under mutex_; atomic so that a thread can watch them briefly before it sleeps.
  std::atomic<uint64_t> generation_ = 0;
  std::atomic<int> busy_ = 0;
  std::atomic<size_t> next_ = 0;
  std::vector<std::thread> helpers_;
};

}  // namespace optbench
