#pragma once

#include "lib/core/host/thread_pool.h"
#include "lib/step/trace/recorded_means.h"
#include "lib/step/trace/trace.h"

namespace optbench::subject {

// Hands out each file of a trace as a step, by iteration and then by rank. Files may hold different
// tensors, or parts of them, so layout() is the current file's. Iterations that are in
// Trace::impossible are left out.
class TraceSource final : public StepSource {
 public:
  // `trace` and `pool` must outlive the source.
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
  std::vector<TensorRecord> tensors_with_means();

  const Trace& trace_;
  ThreadPool& pool_;
  std::vector<std::pair<int64_t, int>> order_;
  size_t handed_out_ = 0;
  RunLayout layout_;
  std::shared_ptr<const TraceFile> file_;
  std::optional<std::pair<int64_t, RecordedMeans>> means_;  // of the ranks of one iteration
  std::vector<std::vector<float>> buffers_;                 // one per thread
};

}  // namespace optbench::subject
