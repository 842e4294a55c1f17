#include <fmt/format.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <map>

#include "lib/advise/evidence.h"
#include "lib/core/errors.h"
#include "lib/core/text.h"
#include "lib/import/recorded_formats.h"
#include "lib/subject/checkpoint/open_checkpoint.h"
#include "lib/subject/drive/replay.h"

namespace optbench::advise {
namespace {

using subject::CheckpointIndex;
using subject::SavedArray;
using subject::SavedTensor;

// A moving average of the gradient or of its square, which has a value for each weight.
struct Average {
  const SavedArray* array = nullptr;
  double beta = 0;
  double correction = 1;  // the factor that takes away its bias towards 0
};

// The arrays from which a tensor's blocks are read. Any of them may be missing.
struct Sources {
  const SavedArray* weight = nullptr;
  Average first;
  Average second;
  int64_t row = kBlock;  // the elements that get a gradient together; a power of two
};

Average average_of(const SavedTensor& tensor, const Hyperparameters& values, int order) {
  const SlotSpec* moment = rule_of(values).average(order);
  const SavedArray* array = moment == nullptr ? nullptr : tensor.find(moment->slot);
  if (array == nullptr || array->length() != element_count(tensor.shape)) return {};
  const double beta = rule_of(values).value_of(moment->beta, values);
  const int64_t count = moment->is_debiased ? 0 : tensor.count.value_or(0);
  return {array, beta, count > 0 ? 1 / (1 - std::pow(beta, static_cast<double>(count))) : 1};
}

// Noise alone leaves m^2 at (1 - beta1) / (1 + beta1) of v. In a row that gets no gradient, m^2 / v
// falls by beta1^2 / beta2 at each step, so the ratio tells for how long the row has had none.
float gap_of(const Sources& sources, double first_squares, double second_sum) {
  constexpr double kSilentBelow = 0.1;
  constexpr double kLongestGap = 300;
  const double beta1 = sources.first.beta;
  const double activity = first_squares / second_sum * (1 + beta1) / (1 - beta1);
  const double decay = beta1 * beta1 / sources.second.beta;
  if (!(activity < kSilentBelow && decay > 0 && decay < 1)) return 1;
  return static_cast<float>(std::clamp(std::log(activity) / std::log(decay), 1.0, kLongestGap));
}

// `first` and `second` are a block of each average, or empty.
void infer_gradients(const Sources& sources, std::vector<float> first, std::vector<float> second,
                     SampledBlock& block) {
  const bool has_first = !first.empty();
  const auto noise_share = static_cast<float>((1 - sources.first.beta) / (1 + sources.first.beta));
  first.resize(kBlock);
  for (float& value : first) value *= static_cast<float>(sources.first.correction);
  for (float& value : second) value *= static_cast<float>(sources.second.correction);
  for (size_t i = second.size(); i < first.size(); ++i)
    second.push_back(first[i] * first[i] / noise_share);
  if (std::ranges::none_of(second, [](float value) { return value > 0; })) return;
  for (size_t begin = 0; begin < first.size(); begin += static_cast<size_t>(sources.row)) {
    double first_squares = 0;
    double second_sum = 0;
    for (size_t i = begin; i < begin + static_cast<size_t>(sources.row); ++i) {
      first_squares += static_cast<double>(first[i]) * first[i];
      second_sum += second[i];
      block.deviation.push_back(std::sqrt(std::max(second[i], 0.0F)));
    }
    block.gaps.push_back(has_first ? gap_of(sources, first_squares, second_sum) : 1);
  }
  block.mean = std::move(first);
}

std::vector<SampledBlock> read_saved_blocks(subject::Checkpoint& checkpoint,
                                            const std::vector<Sources>& all,
                                            std::span<const BlockPlace> places) {
  std::vector<subject::ArrayRange> ranges;
  // Where each place's three arrays are among the ranges. An array's ranges lie together, so that a
  // reader that has to assemble the array does so once.
  std::map<std::pair<size_t, const SavedArray*>, size_t> positions;
  for (size_t begin = 0, end = 0; begin < places.size(); begin = end) {
    while (end < places.size() && places[end].part == places[begin].part) ++end;
    const Sources& sources = all[places[begin].part];
    for (const auto* array : {sources.weight, sources.first.array, sources.second.array}) {
      for (size_t index = begin; array != nullptr && index < end; ++index) {
        positions[{index, array}] = ranges.size();
        ranges.push_back({array, places[index].first, places[index].length});
      }
    }
  }
  const std::vector<std::span<const float>> values = checkpoint.read(ranges);
  std::vector<SampledBlock> blocks(places.size());
  for (size_t index = 0; index < places.size(); ++index) {
    const auto block_of = [&](const SavedArray* array) {
      return array == nullptr ? std::vector<float>{}
                              : whole_block(values[positions.at({index, array})]);
    };
    const Sources& sources = all[places[index].part];
    blocks[index].weights = block_of(sources.weight);
    infer_gradients(sources, block_of(sources.first.array), block_of(sources.second.array),
                    blocks[index]);
  }
  return blocks;
}

void take_groups(const CheckpointIndex& index, Evidence& evidence) {
  for (const auto& group : index.groups) {
    subject::take_hardest_settings(group.values, evidence.settings);
    evidence.note_peak_lr(std::max(group.peak_lr.value_or(0), group.values.lr));
  }
  const auto foreign = std::ranges::find_if(index.groups, [](const auto& group) {
    return !group.foreign_keys.empty() && group.values.algorithm != Algorithm::unknown;
  });
  if (foreign != index.groups.end())
    evidence.notes.push_back(fmt::format("it is taken for {}, which has no setting {}",
                                         rule_of(foreign->values).title,
                                         quote(foreign->foreign_keys.front())));
}

// Adds the trained tensors to the evidence, and gives the arrays of each.
std::vector<Sources> take_tensors(const CheckpointIndex& index, Evidence& evidence) {
  const bool has_state = std::ranges::any_of(
      index.tensors, [](const SavedTensor& tensor) { return tensor.group.has_value(); });
  // Where the state has only indices for names, its weights lie apart. A probe needs only their
  // sizes, so it takes those of the same shape in turn.
  std::map<Shape, std::vector<const SavedTensor*>> loose_weights;
  for (const SavedTensor& tensor : index.tensors) {
    if (!tensor.group && tensor.weight() != nullptr) loose_weights[tensor.shape].push_back(&tensor);
  }
  std::map<Shape, size_t> turns;
  std::vector<Sources> all;
  int64_t largest = 0;
  for (const SavedTensor& tensor : index.tensors) {
    const int64_t length = element_count(tensor.shape);
    if (length == 0 || tensor.group.has_value() != has_state) continue;
    const SavedTensor* holder = tensor.weight() != nullptr ? &tensor : nullptr;
    if (const auto& alike = loose_weights[tensor.shape]; holder == nullptr && !alike.empty())
      holder = alike[turns[tensor.shape]++ % alike.size()];
    Sources& sources = all.emplace_back();
    if (holder != nullptr) sources.weight = holder->weight();
    constexpr int64_t kShortestRow = 16;
    if (tensor.shape.size() > 1)
      sources.row = static_cast<int64_t>(std::bit_floor(
          static_cast<uint64_t>(std::clamp(tensor.shape.back(), kShortestRow, kBlock))));
    if (tensor.group) {
      const Hyperparameters& values = index.groups.at(*tensor.group).values;
      evidence.rules.push_back(values.algorithm);
      sources.first = average_of(tensor, values, 1);
      sources.second = average_of(tensor, values, 2);
    }
    evidence.parts.push_back({evidence.model.tensors.size(), length});
    // A flat buffer with no name holds matrices too, so it must not pass for a norm or a bias.
    constexpr int64_t kLongestVector = int64_t{1} << 16;
    evidence.model.tensors.push_back(
        {tensor.name, tensor.shape,
         !tensor.has_exact_name && tensor.shape.size() == 1 && length > kLongestVector});
    evidence.has_exact_name.push_back(tensor.has_exact_name);
    if (length <= largest) continue;
    largest = length;
    evidence.storage = importer::saved_storage(
        tensor, holder, has_state ? evidence.rules.back() : Algorithm::unknown);
  }
  return all;
}

}  // namespace

Evidence evidence_of_checkpoint(const std::string& place, const std::string& python) {
  const std::shared_ptr<subject::Checkpoint> checkpoint = subject::open_checkpoint(place, python);
  const CheckpointIndex& index = checkpoint->index();
  Evidence evidence;
  evidence.kind = "checkpoint";
  evidence.place = place;
  evidence.model.inputs = index.files;
  evidence.shards = index.is_state_sharded ? index.ranks : 1;
  take_groups(index, evidence);
  const std::vector<Sources> sources = take_tensors(index, evidence);
  if (sources.empty())
    throw InputError(fmt::format("{} holds no weights and no optimizer state", quote(place)));
  evidence.read = [checkpoint, sources](std::span<const BlockPlace> places) {
    return read_saved_blocks(*checkpoint, sources, places);
  };
  int64_t count = 0;
  for (const SavedTensor& tensor : index.tensors) count = std::max(count, tensor.count.value_or(0));
  std::string contents = "its moments";
  if (count > 0) contents += " after " + counted(count, "update");
  if (evidence.rules.empty()) {
    contents = "its weights alone";
    evidence.notes.emplace_back(
        "the checkpoint has no optimizer state, so the rule and its settings are the defaults "
        "unless flags or --from give them");
  }
  evidence.description =
      fmt::format("the checkpoint {} ({}): {}", quote(place), index.kind, contents);
  if (!index.missing.empty())
    evidence.notes.push_back(
        fmt::format("the checkpoint is not whole ({}); see optbench check", index.missing.front()));
  return evidence;
}

}  // namespace optbench::advise
