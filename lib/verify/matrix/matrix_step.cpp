#include "lib/verify/matrix/matrix_step.h"

#include <algorithm>

namespace optbench::verify {

MatrixStep matrix_step_of(const StepHeader& header, const StepSlice& slice) {
  const auto copy = [](std::span<const float> values) {
    return std::vector<float>(values.begin(), values.end());
  };
  const Storage& storage = slice.tensor->storage;
  return {.iteration = header.iteration,
          .rank = header.rank,
          .tensor = *slice.tensor,
          .update = update_of(header, slice),
          .grad = copy(slice.grad),
          .old_momentum = copy(slice.before[storage.first_moment()]),
          .new_momentum = copy(slice.after[storage.first_moment()]),
          .old_weights = copy(slice.before[storage.weight()]),
          .new_weights = copy(slice.after[storage.weight()])};
}

RankFiles::RankFiles(const subject::Trace& trace, int64_t iteration) {
  for (const auto& entry : trace.files().at(iteration)) {
    const subject::TraceFile& file = *files_.emplace_back(trace.open(iteration, entry.first));
    for (size_t index = 0; index < file.tensors.size(); ++index) {
      const subject::TensorRecord& tensor = file.tensors[index];
      if (tensor.storage.rule().reach != Reach::matrix || !file.header.updates(index) ||
          !tensor.storage.has(tensor.storage.first_moment()) || !tensor.extent->holds_whole_shard())
        continue;
      std::vector<Shard>& shards = shards_[tensor.name];
      const auto is_apart = [&](const Shard& other) {
        const subject::Extent& extent = other.file->extent(other.index);
        return extent.shape() == tensor.extent->shape() && overlaps(extent, *tensor.extent).empty();
      };
      if (std::ranges::all_of(shards, is_apart)) shards.push_back({&file, index});
    }
  }
}

std::vector<MatrixStep> RankFiles::whole_tensors() const {
  std::vector<MatrixStep> steps;
  for (const auto& [name, shards] : shards_) {
    int64_t saved = 0;
    for (const Shard& shard : shards) saved += shard.file->extent(shard.index).saved();
    const auto& [file, index] = shards.front();
    const subject::TensorRecord& tensor = file->tensors[index];
    if (saved == 0 || saved != element_count(tensor.logical_shape())) continue;
    steps.push_back(
        {file->header.iteration, file->header.rank, tensor, file->header.update(tensor, index)});
  }
  return steps;
}

void RankFiles::read_values(MatrixStep& step) const {
  using subject::TraceArray;
  const auto whole = [&](TraceArray array) {
    std::vector<float> values(static_cast<size_t>(element_count(step.update.shape)));
    for (const auto& [file, index] : shards_.at(step.tensor.name)) {
      for (const subject::Extent::Run& run : file->extent(index).runs())
        file->read(index, array, run.saved,
                   {values.data() + run.logical, static_cast<size_t>(run.length)});
    }
    return values;
  };
  const Storage& storage = step.tensor.storage;
  step.grad = whole({});
  step.old_momentum = whole(TraceArray::before(storage.first_moment()));
  step.new_momentum = whole(TraceArray::after(storage.first_moment()));
  step.old_weights = whole(TraceArray::before(storage.weight()));
  step.new_weights = whole(TraceArray::after(storage.weight()));
}

}  // namespace optbench::verify
