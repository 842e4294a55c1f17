#pragma once

#include <filesystem>
#include <map>
#include <memory>

#include "lib/core/thread_pool.h"
#include "lib/subject/trace_format.h"

namespace optbench::subject {

// The steps recorded in a folder, for one rank, with the same tensors in each.
class TraceSource final : public StepSource {
 public:
  TraceSource(const std::filesystem::path& folder, ThreadPool& pool);

  const RunLayout& layout() const override { return layout_; }
  const StepHeader* next() override;
  void sweep(const SliceVisitor& visit, bool last) override;

 private:
  std::map<int64_t, std::filesystem::path> unread_;
  ThreadPool& pool_;
  RunLayout layout_;
  std::unique_ptr<SafetensorsReader> file_;
  StepHeader header_;
};

}  // namespace optbench::subject
