#include "lib/subject/trace_source.h"

#include <fmt/format.h>

#include <deque>
#include <utility>

#include "lib/core/errors.h"
#include "lib/core/text.h"

namespace optbench::subject {
namespace {

// Fills in what `known` lacks from `seen`: a gradient or a moment may be absent from some steps.
// False if they disagree.
bool merge(TensorRecord& known, bool& knows_grad, const TensorRecord& seen, bool has_grad) {
  bool agree = known.name == seen.name && known.shape == seen.shape && known.group == seen.group;
  if (has_grad && !std::exchange(knows_grad, true)) known.storage.grad = seen.storage.grad;
  agree = agree && (!has_grad || known.storage.grad == seen.storage.grad) &&
          known.storage.has(Slot::master) == seen.storage.has(Slot::master);
  for (const Slot slot : kSlots) {
    if (!known.storage.has(slot)) known.storage.slots[slot] = seen.storage.slots[slot];
    agree =
        agree && (!seen.storage.has(slot) || known.storage.slots[slot] == seen.storage.slots[slot]);
  }
  return agree;
}

RunLayout layout_of(const std::filesystem::path& folder,
                    const std::map<int64_t, std::filesystem::path>& files, int threads) {
  if (files.empty())
    throw InputError(fmt::format("{} has no step-*.safetensors files", quote(folder.string())));
  TraceStep first = parse_trace_step(SafetensorsReader(files.begin()->second));
  std::deque<bool> knows_grad(first.tensors.size());
  for (const auto& entry : files) {
    const TraceStep step = parse_trace_step(SafetensorsReader(entry.second));
    bool agree = step.math == first.math && step.tensors.size() == first.tensors.size();
    for (size_t index = 0; agree && index < step.tensors.size(); ++index) {
      agree = merge(first.tensors[index], knows_grad[index], step.tensors[index],
                    step.header.steps[index] > 0);
    }
    if (!agree)
      throw InputError(fmt::format("{}: its tensors or formats differ from an earlier step's",
                                   printable(entry.second.string())));
  }
  for (size_t index = 0; index < first.tensors.size(); ++index)
    first.tensors[index].frozen = !knows_grad[index];
  RunLayout layout(std::move(first.tensors), files.rbegin()->first, threads);
  layout.math = first.math;
  return layout;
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
  header_ = parse_trace_step(*file_).header;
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
    if (header_.steps[slice.range.tensor] > 0) slice.grad = read("grad/" + slice.tensor->name);
    for (const Slot slot : kSlots) {
      if (!slice.tensor->storage.has(slot)) continue;
      slice.before[slot] = read(state_key("before", slot, slice.tensor->name));
      slice.after[slot] = read(state_key("after", slot, slice.tensor->name));
    }
    visit(slice);
  });
}

}  // namespace optbench::subject
