#pragma once

#include <filesystem>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "lib/core/io/safetensors.h"
#include "lib/step/step.h"

namespace optbench::subject {

// A set of iterations, as inclusive ranges. The default set has all iterations.
class IterationSet {
 public:
  IterationSet() = default;
  // Parses text such as "1-3,300". Throws InputError, which names `flag`.
  explicit IterationSet(const std::string& text, std::string_view flag = "--trace-steps");

  bool contains(int64_t iteration) const;
  int64_t count_up_to(int64_t last) const;

 private:
  std::vector<std::pair<int64_t, int64_t>> ranges_;
};

// Saves the chosen steps in `folder`, which it creates, and never replaces a file. The constructor
// throws ResourceError if the steps cannot fit on the disk.
class TraceWriter final : public StepObserver {
 public:
  TraceWriter(const RunLayout& layout, std::filesystem::path folder, IterationSet iterations,
              std::string producer);

  void begin_step(const StepHeader& header) override;
  void observe(const StepHeader& header, const StepSlice& slice) override;
  void end_step(const StepHeader& header) override;

 private:
  void list_entries(const std::vector<int64_t>& steps);
  void require_disk_space() const;

  const RunLayout& layout_;
  std::filesystem::path folder_;
  IterationSet iterations_;
  std::string producer_;
  // For each tensor: its gradient if it has one, then before and after for each slot that it has.
  std::vector<SafetensorsWriter::Entry> entries_;
  std::vector<size_t> first_entry_;
  std::unique_ptr<SafetensorsWriter> writer_;
};

}  // namespace optbench::subject
