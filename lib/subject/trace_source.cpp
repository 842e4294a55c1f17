#include "lib/subject/trace_source.h"

#include <fmt/format.h>

#include <algorithm>

#include "lib/core/errors.h"
#include "lib/core/text.h"

namespace optbench::subject {
namespace {

RunLayout layout_of(const std::filesystem::path& folder,
                    const std::map<int64_t, std::filesystem::path>& files, int threads) {
  if (files.empty())
    throw InputError(fmt::format("{} has no step-*.safetensors files", quote(folder.string())));
  TraceStep first = parse_trace_step(SafetensorsReader(files.begin()->second));
  RunLayout layout(std::move(first.tensors), files.rbegin()->first, threads);
  layout.math = first.math;
  return layout;
}

bool same_tensor(const TensorRecord& a, const TensorRecord& b) {
  return a.name == b.name && a.shape == b.shape && a.group == b.group && a.storage == b.storage;
}

}  // namespace

TraceSource::TraceSource(const std::filesystem::path& folder, ThreadPool& pool)
    : unread_(trace_files(folder)),
      pool_(pool),
      layout_(layout_of(folder, unread_, pool.threads())) {}

const StepHeader* TraceSource::next() {
  if (unread_.empty()) return nullptr;
  const auto entry = unread_.extract(unread_.begin());
  file_ = std::make_unique<SafetensorsReader>(entry.mapped());
  const TraceStep step = parse_trace_step(*file_);
  if (step.math != layout_.math ||
      !std::equal(step.tensors.begin(), step.tensors.end(), layout_.tensors.begin(),
                  layout_.tensors.end(), &same_tensor)) {
    throw InputError(fmt::format("{}: its tensors or formats differ from the first step's",
                                 printable(file_->path().string())));
  }
  header_ = step.header;
  header_.iteration = entry.key();
  return &header_;
}

void TraceSource::sweep(const SliceVisitor& visit, bool /*last*/) {
  pool_.for_each(layout_.slices.size(), [&](size_t index, size_t thread) {
    StepSlice slice;
    slice.index = index;
    slice.thread = thread;
    slice.range = layout_.slices[index];
    slice.tensor = &layout_.tensors[slice.range.tensor];
    std::vector<float> buffer((1 + 2 * kSlots.size()) * slice.range.length);
    size_t used = 0;
    // A moment that is missing is a fresh one: zeros.
    const auto read = [&](const std::string& key) {
      const std::span<float> values =
          std::span(buffer).subspan(used++ * slice.range.length, slice.range.length);
      const auto stored = file_->tensors().find(key);
      if (stored != file_->tensors().end())
        file_->read_floats(stored->second, slice.range.begin, values);
      return values;
    };
    slice.grad = read("grad/" + slice.tensor->name);
    for (const Slot slot : kSlots) {
      if (!slice.tensor->storage.has(slot)) continue;
      slice.before[slot] = read(state_key("before", slot, slice.tensor->name));
      slice.after[slot] = read(state_key("after", slot, slice.tensor->name));
    }
    visit(slice);
  });
}

}  // namespace optbench::subject
