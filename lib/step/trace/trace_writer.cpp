#include "lib/step/trace/trace_writer.h"

#include <fmt/format.h>

#include <algorithm>

#include "lib/core/errors.h"
#include "lib/core/text.h"
#include "lib/step/trace/trace_format.h"

namespace optbench::subject {

IterationSet::IterationSet(const std::string& text, std::string_view flag) {
  for (const std::string& item : split(text, ',')) {
    const std::vector<std::string> ends = split(item, '-');
    const uint64_t first = parse_unsigned(ends.front()).value_or(0);
    const uint64_t last = parse_unsigned(ends.back()).value_or(0);
    if (ends.size() > 2 || first == 0 || last < first || last > uint64_t{INT64_MAX}) {
      throw InputError(fmt::format(
          "{}: {} is not a step or a range of steps; write them as 1-3,300", flag, quote(item)));
    }
    ranges_.emplace_back(first, last);
  }
  std::sort(ranges_.begin(), ranges_.end());
}

bool IterationSet::contains(int64_t iteration) const {
  return count_up_to(iteration) > count_up_to(iteration - 1);
}

int64_t IterationSet::count_up_to(int64_t last) const {
  if (ranges_.empty()) return last;
  int64_t count = 0;
  int64_t covered = 0;
  for (const auto& [from, to] : ranges_) {
    count += std::max<int64_t>(0, std::min(to, last) - std::max(from - 1, covered));
    covered = std::max(covered, to);
  }
  return count;
}

TraceWriter::TraceWriter(const RunLayout& layout, std::filesystem::path folder,
                         IterationSet iterations, std::string producer)
    : layout_(layout),
      folder_(std::move(folder)),
      iterations_(std::move(iterations)),
      producer_(std::move(producer)) {
  list_entries(std::vector<int64_t>(layout.tensors.size(), 1));
  std::error_code error;
  std::filesystem::create_directories(folder_, error);
  if (error)
    throw ResourceError(
        fmt::format("cannot create {}: {}", quote(folder_.string()), error.message()));
  require_disk_space();
}

void TraceWriter::list_entries(const std::vector<int64_t>& steps) {
  entries_.clear();
  first_entry_.clear();
  for (const TensorRecord& tensor : layout_.tensors) {
    const bool has_grad = steps[first_entry_.size()] > 0;
    first_entry_.push_back(entries_.size());
    const Shape shape = tensor.piece ? Shape{tensor.length} : tensor.shape;
    if (has_grad)
      entries_.push_back({"grad/" + tensor.name, safetensors_name(tensor.storage.grad), shape});
    for (const Slot slot : kSlots) {
      if (!tensor.storage.has(slot)) continue;
      const std::string dtype = safetensors_name(saved_dtype(tensor.storage.format(slot)));
      for (const char* when : {"before", "after"})
        entries_.push_back({state_key(when, slot, tensor.name), dtype, shape});
    }
  }
}

void TraceWriter::require_disk_space() const {
  double bytes = 0;
  for (const SafetensorsWriter::Entry& entry : entries_) {
    bytes += static_cast<double>(element_bytes(entry.dtype)) *
             static_cast<double>(element_count(entry.shape));
  }
  bytes *= static_cast<double>(iterations_.count_up_to(layout_.iterations));
  std::error_code unknown;
  const auto free = static_cast<double>(std::filesystem::space(folder_, unknown).available);
  if (bytes > free) {
    throw ResourceError(
        fmt::format("the trace needs {} and {} has {} free; record fewer steps with --trace-steps",
                    with_byte_unit(bytes), quote(folder_.string()), with_byte_unit(free)));
  }
}

void TraceWriter::begin_step(const StepHeader& header) {
  if (!iterations_.contains(header.iteration)) return;
  list_entries(header.steps);
  const std::optional<int> rank =
      layout_.peers == nullptr ? std::nullopt : std::optional(header.rank);
  writer_ =
      std::make_unique<SafetensorsWriter>(folder_ / trace_file_name(header.iteration, rank),
                                          entries_, trace_metadata(layout_, header, producer_));
}

void TraceWriter::observe(const StepHeader& /*header*/, const StepSlice& slice) {
  if (!writer_) return;
  size_t entry = first_entry_[slice.range.tensor];
  if (!slice.grad.empty()) writer_->write_floats(entry++, slice.range.begin, slice.grad);
  for (const Slot slot : kSlots) {
    if (!slice.tensor->storage.has(slot)) continue;
    writer_->write_floats(entry++, slice.range.begin, slice.before[slot]);
    writer_->write_floats(entry++, slice.range.begin, slice.after[slot]);
  }
}

void TraceWriter::end_step(const StepHeader& /*header*/) {
  if (writer_) writer_->file().create();
  writer_.reset();
}

}  // namespace optbench::subject
