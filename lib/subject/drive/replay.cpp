#include "lib/subject/drive/replay.h"

#include <fmt/format.h>

#include <cmath>

#include "lib/core/errors.h"
#include "lib/core/text.h"
#include "lib/reference/random.h"

namespace optbench::subject {
namespace {

// An unbroken stretch this long is replayed alone: it reaches the horizon of beta2 0.95.
constexpr int64_t kLongStretch = 100;
// With this many steps, more elements are worth more than further steps with a smaller sample.
constexpr int64_t kEnoughStepsToResample = 16;
// A whole number of any format's blocks.
constexpr int64_t kThinningBlock = 256;
constexpr int64_t kMostValuesToKeep = int64_t{1} << 25;

// The part of an extent that has these ascending ranges of its saved values.
std::shared_ptr<const Extent> saved_part(const Extent& extent, const Ranges& saved) {
  const std::vector<Extent::Run> runs = extent.runs();
  Ranges ranges;
  auto run = runs.begin();
  for (auto [begin, end] : saved) {
    while (begin < end) {
      while (run->saved + run->length <= begin) ++run;
      const int64_t length = std::min(end, run->saved + run->length) - begin;
      const int64_t logical = run->logical + begin - run->saved;
      ranges.emplace_back(logical, logical + length);
      begin += length;
    }
  }
  return std::make_shared<Extent>(extent.shape(), Shape{}, extent.shape(), ranges);
}

std::shared_ptr<const Extent> shared_part(const Extent& first, const Extent& second) {
  Ranges saved;
  for (const Overlap& overlap : overlaps(first, second))
    saved.emplace_back(overlap.first, overlap.first + overlap.length);
  return saved_part(first, saved);
}

// About `share` of the extent's blocks, evenly spread, and the block of the value at `peak`.
std::shared_ptr<const Extent> spread_part(const Extent& extent, double share, int64_t peak) {
  const int64_t blocks = ceil_div(extent.saved(), kThinningBlock);
  const int64_t count = std::max<int64_t>(1, std::llround(share * static_cast<double>(blocks)));
  std::set<int64_t> chosen{peak / kThinningBlock};
  for (int64_t turn = 0; turn < count; ++turn) chosen.insert(turn * blocks / count);
  Ranges saved;
  for (const int64_t block : chosen)
    saved.emplace_back(block * kThinningBlock,
                       std::min((block + 1) * kThinningBlock, extent.saved()));
  return saved_part(extent, saved);
}

int64_t saved_elements(const TraceFile& file) {
  int64_t total = 0;
  for (const TensorRecord& tensor : file.tensors) total += tensor.extent->saved();
  return total;
}

// Returns read(first, values), which reads the elements that `wanted` has from an array that holds
// at least those.
auto part_reader(const std::shared_ptr<const TraceFile>& file, size_t tensor, TraceArray array,
                 const Extent& wanted) {
  return
      [=, parts = overlaps(wanted, file->extent(tensor))](int64_t first, std::span<float> values) {
        auto part = std::partition_point(parts.begin(), parts.end(), [&](const Overlap& overlap) {
          return overlap.first + overlap.length <= first;
        });
        for (; !values.empty(); ++part) {
          const auto count =
              static_cast<size_t>(std::min(std::ssize(values), part->first + part->length - first));
          file->read(tensor, array, part->second + first - part->first, values.first(count));
          values = values.subspan(count);
          first += static_cast<int64_t>(count);
        }
      };
}

}  // namespace

class Replay::Gradients final : public workload::GradientSource {
 public:
  Gradients(const Replay& replay, uint64_t seed)
      : GradientSource({}),
        replay_(replay),
        draws_(seed, reference::Purpose::resampled_steps, 0, 0) {}

  int parts(size_t /*tensor*/) const override { return 1; }
  int64_t tokens(int64_t /*iteration*/, int /*microbatch*/) const override { return 1; }

  bool has_gradient(int64_t iteration, size_t tensor) override {
    if (std::exchange(loaded_, iteration) != iteration) load(iteration);
    return !(*values_)[tensor].empty();
  }

  void fill_leaf(int64_t /*iteration*/, size_t tensor, const workload::Leaf& /*leaf*/,
                 const ElementMap& elements, std::span<float> values) const override {
    elements.for_each_run(values, [&](int64_t first, std::span<float> run) {
      std::copy_n((*values_)[tensor].begin() + first, run.size(), run.begin());
    });
  }

 private:
  void load(int64_t iteration) {
    const int64_t count = replay_.steps();
    const auto step =
        static_cast<size_t>(iteration <= count ? iteration - 1 : draws_.at(iteration) % count);
    if (replay_.kept_steps_.empty()) read_ = replay_.read_step(step);
    values_ = replay_.kept_steps_.empty() ? &read_ : &replay_.kept_steps_[step];
  }

  const Replay& replay_;
  reference::RandomStream draws_;
  int64_t loaded_ = 0;
  StepValues read_;
  const StepValues* values_ = nullptr;
};

Replay::Replay(const std::filesystem::path& folder) : trace_(folder) {
  if (const std::string missing = trace_.missing_ranks(); !missing.empty())
    throw InputError(fmt::format("{}: {}", printable(folder.string()), missing));
  find_steps();
  find_tensors();
  make_model();
  note_coverage();
}

// A format drifts most under the longest memory, and with the least eps to hide an underflow.
void take_hardest_settings(const Hyperparameters& group, std::vector<Hyperparameters>& settings) {
  auto known = std::ranges::find(settings, group.algorithm, &Hyperparameters::algorithm);
  if (known == settings.end())
    known =
        settings.insert(rule_of(group).reach == Reach::matrix ? settings.begin() : known, group);
  for (const FieldSpec& field : rule_of(group).fields) {
    const bool is_larger = field.of(group) > field.of(*known);
    if (field.hardest == (is_larger ? "largest" : "smallest")) field.set(*known, field.of(group));
  }
  // All rules share the first one's lr and decay.
  Hyperparameters& first = settings.front();
  for (const Hyperparameters& other : settings) {
    first.lr = std::max({first.lr, other.lr, group.lr});
    first.weight_decay = std::max({first.weight_decay, other.weight_decay, group.weight_decay});
  }
}

bool Replay::has_cut_matrix() const {
  return std::ranges::any_of(model_->tensors, [](const workload::TensorSpec& tensor) {
    return tensor.flattened && tensor.is_hidden_matrix();
  });
}

void Replay::find_steps() {
  int64_t last = trace_.first_step() - 1;
  int64_t first_elements = 0;
  bool has_gap = false;
  for (const auto& entry : trace_.files()) {
    const bool follows = std::exchange(last, entry.first) + 1 == entry.first;
    has_gap = has_gap || (!follows && !iterations_.empty());
    if (has_gap && unbroken_steps_ >= kLongStretch) break;
    const std::shared_ptr<const TraceFile> file = trace_.open(entry.first, 0);
    const StepHeader& header = file->header;
    if (header.skipped || header.groups.empty() || trace_.impossible.contains(entry.first))
      continue;
    if (iterations_.empty()) {
      first_elements = saved_elements(*file);
      if (header.step > 1)
        warnings_.push_back(fmt::format(
            "the trace begins at update {}, and the replay from fresh moments", header.step));
    }
    iterations_.push_back(entry.first);
    if (!has_gap) ++unbroken_steps_;
    for (const Hyperparameters& group : header.groups) take_hardest_settings(group, settings_);
  }
  if (iterations_.empty())
    throw InputError(fmt::format("{} has no applied step", quote(trace_.place().string())));
  if (unbroken_steps_ < kLongStretch) drop_smaller_samples(first_elements);
}

// The recorder keeps fewer elements of a job's later steps, and a replay has only the elements that
// all of its steps share.
void Replay::drop_smaller_samples(int64_t first_elements) {
  const auto is_smaller = [&](int64_t iteration) {
    return saved_elements(*trace_.open(iteration, 0)) < first_elements;
  };
  const auto smaller = std::find_if(iterations_.begin(), iterations_.end(), is_smaller);
  if (smaller - iterations_.begin() < kEnoughStepsToResample) return;
  iterations_.erase(smaller, iterations_.end());
  unbroken_steps_ = std::min(unbroken_steps_, steps());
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
    spec.read = part_reader(file, file->find(tensor.name).value(), TraceArray::before(Slot::master),
                            extent);
  }
  model_ = std::make_shared<workload::Model>(std::move(model));
}

void Replay::note_coverage() {
  std::set<std::string> names;
  for (const Tensor& tensor : tensors_) names.insert(tensor.name);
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
  is_sampled_ = model_->elements() < logical;
  if (is_sampled_)
    warnings_.push_back(fmt::format(
        "the replay has {:.3g}% of the model: the elements that all of its steps recorded",
        100 * static_cast<double>(model_->elements()) / static_cast<double>(logical)));
}

std::vector<std::vector<float>> Replay::read(size_t step,
                                             std::span<const Stretch> stretches) const {
  StepValues gradients;
  std::shared_ptr<const TraceFile> file;
  for (const Stretch& stretch : stretches) {
    const Tensor& tensor = tensors_.at(stretch.tensor);
    if (!file || file->header.rank != tensor.rank)
      file = trace_.open(iterations_.at(step), tensor.rank);
    const size_t index = file->find(tensor.name).value();
    std::vector<float>& values = gradients.emplace_back();
    if (file->tensors[index].frozen) continue;
    values.resize(static_cast<size_t>(stretch.length));
    part_reader(file, index, TraceArray{}, *tensor.extent)(stretch.first, values);
    for (float& value : values) value *= file->header.grad_scale;
  }
  return gradients;
}

Replay::StepValues Replay::read_step(size_t step) const {
  std::vector<Stretch> all;
  all.reserve(tensors_.size());
  for (const Tensor& tensor : tensors_) all.push_back({all.size(), 0, tensor.extent->saved()});
  return read(step, all);
}

// For each tensor, the place among its saved values of the largest gradient of any step.
std::vector<int64_t> Replay::largest_gradients() const {
  std::vector<int64_t> places(tensors_.size());
  std::vector<float> largest(tensors_.size());
  for (size_t step = 0; step < iterations_.size(); ++step) {
    const StepValues gradients = read_step(step);
    for (size_t tensor = 0; tensor < gradients.size(); ++tensor) {
      for (size_t place = 0; place < gradients[tensor].size(); ++place) {
        if (const float size = std::fabs(gradients[tensor][place]); size > largest[tensor]) {
          largest[tensor] = size;
          places[tensor] = static_cast<int64_t>(place);
        }
      }
    }
  }
  return places;
}

Replay Replay::thinned(int64_t elements) const {
  Replay thin = *this;
  if (elements < model_->elements()) {
    const double share = static_cast<double>(elements) / static_cast<double>(model_->elements());
    // A tensor's largest gradient sets a scale that covers the whole tensor, so it must stay.
    const std::vector<int64_t> peaks = largest_gradients();
    for (size_t index = 0; index < tensors_.size(); ++index)
      thin.tensors_[index].extent = spread_part(*tensors_[index].extent, share, peaks[index]);
    thin.make_model();
  }
  if (thin.model_->elements() * steps() <= kMostValuesToKeep) {
    for (size_t step = 0; step < iterations_.size(); ++step)
      thin.kept_steps_.push_back(thin.read_step(step));
  }
  return thin;
}

std::unique_ptr<workload::GradientSource> Replay::gradients(uint64_t seed) const {
  return std::make_unique<Gradients>(*this, seed);
}

}  // namespace optbench::subject
