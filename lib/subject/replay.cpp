#include "lib/subject/replay.h"

#include <fmt/format.h>

#include "lib/core/errors.h"
#include "lib/core/text.h"

namespace optbench::subject {
namespace {

std::shared_ptr<const Extent> shared_part(const Extent& first, const Extent& second) {
  const std::vector<Extent::Run> runs = first.runs();
  Ranges ranges;
  auto run = runs.begin();
  for (const Overlap& overlap : overlaps(first, second)) {
    while (run->saved + run->length <= overlap.first) ++run;
    const int64_t begin = run->logical + overlap.first - run->saved;
    ranges.emplace_back(begin, begin + overlap.length);
  }
  return std::make_shared<Extent>(first.shape(), Shape{}, first.shape(), ranges);
}

}  // namespace

// Reads the elements that `wanted` has, from an array that holds at least those.
class Replay::PartReader {
 public:
  PartReader(std::shared_ptr<const TraceFile> file, size_t tensor, SavedArray array,
             const Extent& wanted)
      : file_(std::move(file)),
        tensor_(tensor),
        array_(array),
        parts_(overlaps(wanted, file_->extent(tensor))) {}

  const TraceFile& file() const { return *file_; }

  void operator()(int64_t first, std::span<float> values) const {
    auto part = std::partition_point(parts_.begin(), parts_.end(), [&](const Overlap& overlap) {
      return overlap.first + overlap.length <= first;
    });
    for (; !values.empty(); ++part) {
      const auto count =
          static_cast<size_t>(std::min(std::ssize(values), part->first + part->length - first));
      file_->read(tensor_, array_, part->second + first - part->first, values.first(count));
      values = values.subspan(count);
      first += static_cast<int64_t>(count);
    }
  }

 private:
  std::shared_ptr<const TraceFile> file_;
  size_t tensor_;
  SavedArray array_;
  std::vector<Overlap> parts_;
};

class Replay::Gradients final : public workload::GradientSource {
 public:
  explicit Gradients(const Replay& replay) : GradientSource({}), replay_(replay) {}

  int parts(size_t /*tensor*/) const override { return 1; }
  int64_t tokens(int64_t /*iteration*/, int /*microbatch*/) const override { return 1; }

  bool has_gradient(int64_t iteration, size_t tensor) override {
    load(iteration);
    return readers_[tensor].has_value();
  }

  void fill_leaf(int64_t /*iteration*/, size_t tensor, const workload::Leaf& /*leaf*/,
                 const ElementMap& elements, std::span<float> values) const override {
    const PartReader& reader = readers_[tensor].value();
    elements.for_each_run(values, std::cref(reader));
    for (float& value : values) value *= reader.file().header.grad_scale;
  }

 private:
  void load(int64_t iteration) {
    if (std::exchange(loaded_, iteration) == iteration) return;
    readers_.clear();
    std::shared_ptr<const TraceFile> file;
    for (const Tensor& tensor : replay_.tensors_) {
      if (!file || file->header.rank != tensor.rank)
        file = replay_.trace_.open(replay_.iterations_.at(static_cast<size_t>(iteration - 1)),
                                   tensor.rank);
      const size_t index = file->find(tensor.name).value();
      readers_.emplace_back();
      if (!file->tensors[index].frozen)
        readers_.back().emplace(file, index, SavedArray{}, *tensor.extent);
    }
  }

  const Replay& replay_;
  int64_t loaded_ = 0;
  std::vector<std::optional<PartReader>> readers_;
};

Replay::Replay(const std::filesystem::path& folder) : trace_(folder) {
  if (const std::string missing = trace_.missing_ranks(); !missing.empty())
    throw InputError(fmt::format("{}: {}", printable(folder.string()), missing));
  find_steps();
  find_tensors();
  make_model();
}

void Replay::find_steps() {
  int64_t last = trace_.files().begin()->first - 1;
  for (const auto& entry : trace_.files()) {
    if (entry.first != last + 1) {
      gap_ = {last, entry.first};
      break;
    }
    const StepHeader header = trace_.open(++last, 0)->header;
    if (header.skipped || header.groups.empty()) continue;
    if (iterations_.empty()) {
      settings_ = header.groups.front();
      if (header.step > 1)
        warnings_.push_back(fmt::format(
            "the trace begins at update {}, and the replay from fresh moments", header.step));
    }
    iterations_.push_back(last);
    for (const Hyperparameters& group : header.groups) {
      settings_.lr = std::max(settings_.lr, group.lr);
      settings_.weight_decay = std::max(settings_.weight_decay, group.weight_decay);
    }
  }
  if (iterations_.empty())
    throw InputError(fmt::format("{} has no applied step{}", quote(trace_.place().string()),
                                 gap_ ? " before its first gap" : ""));
}

void Replay::find_tensors() {
  for (const auto& entry : trace_.files().at(iterations_.front())) {
    std::vector<Tensor> own;
    const std::shared_ptr<const TraceFile> first = trace_.open(iterations_.front(), entry.first);
    for (const TensorRecord& tensor : first->tensors)
      own.push_back({tensor.name, entry.first, tensor.extent});
    for (const int64_t iteration : iterations_) {
      const std::shared_ptr<const TraceFile> file = trace_.open(iteration, entry.first);
      for (size_t index = 0; file && index < file->tensors.size(); ++index)
        lengths_[file->tensors[index].name] = element_count(file->extent(index).shape());
      std::erase_if(own, [&](const Tensor& tensor) { return !file || !file->find(tensor.name); });
      for (Tensor& tensor : own) {
        const Extent& extent = file->extent(file->find(tensor.name).value());
        if (extent != *tensor.extent) tensor.extent = shared_part(*tensor.extent, extent);
      }
    }
    std::erase_if(own, [&](const Tensor& tensor) {
      const auto is_replica = [&](const Tensor& earlier) {
        return earlier.name == tensor.name && !overlaps(*earlier.extent, *tensor.extent).empty();
      };
      return tensor.extent->saved() == 0 ||
             std::any_of(tensors_.begin(), tensors_.end(), is_replica);
    });
    tensors_.insert(tensors_.end(), own.begin(), own.end());
  }
  if (tensors_.empty())
    throw InputError(
        fmt::format("no element is in every step of {}", quote(trace_.place().string())));
}

void Replay::make_model() {
  workload::Model model;
  model.inputs = trace_.paths();
  std::shared_ptr<const TraceFile> file;
  std::set<std::string> names;
  for (const Tensor& tensor : tensors_) {
    if (!file || file->header.rank != tensor.rank)
      file = trace_.open(iterations_.front(), tensor.rank);
    const Extent& extent = *tensor.extent;
    const bool is_first = names.insert(tensor.name).second;
    workload::TensorSpec& spec = model.tensors.emplace_back();
    spec.name = is_first ? tensor.name : fmt::format("rank{}.{}", tensor.rank, tensor.name);
    const bool is_whole = extent.saved() == element_count(extent.shape());
    spec.shape = is_whole ? extent.shape() : Shape{extent.saved()};
    spec.flattened = !is_whole && extent.shape().size() > 1;
    spec.read =
        PartReader(file, file->find(tensor.name).value(), SavedArray::before(Slot::master), extent);
  }
  int64_t logical = 0;
  std::vector<std::string> left_out;
  for (const auto& [name, length] : lengths_) {
    if (names.contains(name)) logical += length;
    if (!names.contains(name) && length > 0) left_out.push_back(name);
  }
  if (!left_out.empty())
    warnings_.push_back(fmt::format("{} left out, such as {}: not every step has them",
                                    counted(std::ssize(left_out), "tensor"),
                                    quote(left_out.front())));
  if (model.elements() < logical)
    warnings_.push_back(fmt::format(
        "the trace holds {:.3g}% of the model, so a scale for a whole tensor sees a narrower range "
        "than it would in training",
        100 * static_cast<double>(model.elements()) / static_cast<double>(logical)));
  model_ = std::make_shared<workload::Model>(std::move(model));
}

int64_t Replay::steps(int64_t asked) const {
  const int64_t length = std::ssize(iterations_);
  if (asked > 0 ? asked <= length : !gap_) return asked > 0 ? asked : length;
  if (gap_) {
    throw InputError(fmt::format(
        "{} jumps from step {} to {}, and gaps are never joined; --steps {} replays up to there",
        quote(trace_.place().string()), gap_->first, gap_->second, length));
  }
  throw InputError(fmt::format("{} has {}, fewer than --steps {}, and is never repeated",
                               quote(trace_.place().string()), counted(length, "applied step"),
                               asked));
}

std::unique_ptr<workload::GradientSource> Replay::gradients() const {
  return std::make_unique<Gradients>(*this);
}

}  // namespace optbench::subject
