#include "lib/step/trace/trace_source.h"

namespace optbench::subject {

TraceSource::TraceSource(const Trace& trace, ThreadPool& pool)
    : trace_(trace),
      pool_(pool),
      layout_({}, 0, pool.threads()),
      buffers_(static_cast<size_t>(pool.threads())) {
  for (const auto& [iteration, ranks] : trace.files()) {
    if (trace.impossible.contains(iteration)) continue;
    for (const auto& entry : ranks) order_.emplace_back(iteration, entry.first);
  }
  lay_out({});
}

void TraceSource::lay_out(std::vector<TensorRecord> tensors) {
  const int64_t last = order_.empty() ? 0 : order_.back().first;
  layout_ = RunLayout(std::move(tensors), last, pool_.threads(), kLongSlice);
  layout_.is_recorded = true;
}

std::vector<TensorRecord> TraceSource::tensors_with_means() {
  if (std::ranges::none_of(file_->tensors, [](const TensorRecord& tensor) {
        return tensor.storage.rule().reach == Reach::tensor;
      }))
    return file_->tensors;
  const int64_t iteration = file_->header.iteration;
  if (!means_ || means_->first != iteration) {
    means_.emplace(iteration, RecordedMeans());
    for (const auto& [rank, path] : trace_.files().at(iteration))
      means_->second.add(rank == file_->header.rank ? *file_ : *trace_.open(iteration, rank));
  }
  return means_->second.completed(*file_);
}

const StepHeader* TraceSource::next() {
  if (handed_out_ == order_.size()) return nullptr;
  const auto [iteration, rank] = order_[handed_out_++];
  file_ = trace_.open(iteration, rank);
  lay_out(tensors_with_means());
  return &file_->header;
}

bool TraceSource::ends_iteration() const {
  return handed_out_ == order_.size() || order_[handed_out_].first != file_->header.iteration;
}

void TraceSource::sweep(const SliceVisitor& visit, bool /*last*/) {
  pool_.for_each(layout_.slices.size(), [&](size_t index, size_t thread) {
    StepSlice slice = slice_at(layout_, index, thread);
    std::vector<float>& buffer = buffers_[thread];
    const auto slots = static_cast<size_t>(
        std::ranges::count_if(kSlots, [&](Slot slot) { return slice.tensor->storage.has(slot); }));
    buffer.resize(std::max(buffer.size(), (1 + 2 * slots) * slice.range.length));
    size_t used = 0;
    const auto read = [&](TraceArray array) {
      const std::span<float> values =
          std::span(buffer).subspan(used++ * slice.range.length, slice.range.length);
      file_->read(slice.range.tensor, array, slice.range.begin, values);
      return values;
    };
    if (!slice.tensor->frozen) slice.grad = read({});
    for (const Slot slot : kSlots) {
      if (!slice.tensor->storage.has(slot)) continue;
      slice.before[slot] = read(TraceArray::before(slot));
      slice.after[slot] = read(TraceArray::after(slot));
    }
    visit(slice);
  });
}

}  // namespace optbench::subject
