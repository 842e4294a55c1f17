#pragma once

#include "lib/core/host/thread_pool.h"
#include "lib/step/trace/trace.h"

namespace optbench::subject {

// Hands out each file as a step, by iteration and then by rank. Each may hold other tensors, or
// other parts of them, so the layout is that of the current one. It leaves out an iteration whose
// settings are impossible.
class TraceSource final : public StepSource {
 public:
  // Both must outlive it.
  TraceSource(const Trace& trace, ThreadPool& pool);

  const RunLayout& layout() const override { return layout_; }
  const StepHeader* next() override;
  void sweep(const SliceVisitor& visit, bool last) override;

  const Trace& trace() const { return trace_; }
  ThreadPool& pool() const { return pool_; }
  const std::shared_ptr<const TraceFile>& file() const { return file_; }
  // Whether the current file is the last of its iteration.
  bool ends_iteration() const;

 private:
  void lay_out(std::vector<TensorRecord> tensors);

  const Trace& trace_;
  ThreadPool& pool_;
  std::vector<std::pair<int64_t, int>> order_;
  size_t handed_out_ = 0;
  RunLayout layout_;
  std::shared_ptr<const TraceFile> file_;
  std::vector<std::vector<float>> buffers_;  // one per thread
};

}  // namespace optbench::subject
