#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <map>

#include "lib/advise/evidence.h"
#include "lib/core/text.h"
#include "lib/run/drift_verdict.h"
#include "lib/subject/drive/replay.h"

namespace optbench::advise {
namespace {

using subject::Replay;

// Of a longer trace, an even spread of this many steps is read.
constexpr int64_t kMostStepsRead = 256;
constexpr int64_t kMostRecordedValues = int64_t{1} << 25;

// The positions of at most kMostStepsRead of `count` steps.
std::vector<size_t> spread_steps(int64_t count) {
  const int64_t taken = std::min(count, kMostStepsRead);
  std::vector<size_t> steps;
  steps.reserve(static_cast<size_t>(taken));
  for (int64_t turn = 0; turn < taken; ++turn)
    steps.push_back(static_cast<size_t>(turn * count / taken));
  return steps;
}

// A warm-up may outlast the steps that are replayed, so this looks through the whole trace.
void find_peak_lr(const subject::Trace& trace, Evidence& evidence) {
  std::vector<int64_t> iterations;
  for (const auto& entry : trace.files()) iterations.push_back(entry.first);
  std::map<size_t, double> peaks;
  for (const size_t step : spread_steps(std::ssize(iterations))) {
    const std::shared_ptr<const subject::TraceFile> file = trace.open(iterations[step], 0);
    for (size_t group = 0; file && group < file->header.groups.size(); ++group)
      peaks[group] = std::max(peaks[group], file->header.groups[group].lr);
  }
  for (const auto& entry : peaks) evidence.note_peak_lr(entry.second);
}

// The model has every tensor that an optimizer's group lists, even one that the recorder kept no
// element of. Gives each tensor's position by its name.
std::map<std::string, size_t> find_tensors(const Replay& replay, Evidence& evidence) {
  const int64_t iteration = replay.iteration_of(0);
  std::map<std::string, size_t> positions;
  int64_t largest = 0;
  int64_t most_held = 1;
  for (const auto& entry : replay.trace().files().at(iteration)) {
    const std::shared_ptr<const subject::TraceFile> file =
        replay.trace().open(iteration, entry.first);
    int64_t held = 0;
    for (size_t index = 0; index < file->tensors.size(); ++index) {
      const subject::TensorRecord& tensor = file->tensors[index];
      const int64_t length = element_count(tensor.logical_shape());
      if (length == 0 || !file->saved[index].whole.is_trainable) continue;
      held += tensor.extent->shard_length().value_or(length);
      if (!positions.emplace(tensor.name, positions.size()).second) continue;
      evidence.model.tensors.push_back({tensor.name, tensor.logical_shape()});
      evidence.rules.push_back(file->header.groups.at(tensor.group).algorithm);
      if (tensor.frozen || length <= largest) continue;
      largest = length;
      evidence.storage = tensor.storage;
    }
    most_held = std::max(most_held, held);
  }
  evidence.has_exact_name.assign(positions.size(), true);
  const double share =
      static_cast<double>(evidence.model.elements()) / static_cast<double>(most_held);
  evidence.shards = std::max(1, static_cast<int>(std::lround(share)));
  return positions;
}

// `tensors` has, for each of the evidence's parts, its position in the replay.
std::vector<SampledBlock> read_recorded_blocks(const Replay& replay,
                                               const std::vector<size_t>& tensors,
                                               std::span<const BlockPlace> places) {
  std::vector<SampledBlock> blocks(places.size());
  std::vector<Replay::Stretch> stretches;
  for (const BlockPlace& place : places) {
    std::vector<float> weights(static_cast<size_t>(place.length));
    replay.model()->tensors[tensors[place.part]].read(place.first, weights);
    blocks[stretches.size()].weights = whole_block(weights);
    stretches.push_back({tensors[place.part], place.first, place.length});
  }
  for (const size_t step : spread_steps(replay.steps())) {
    const std::vector<std::vector<float>> gradients = replay.read(step, stretches);
    for (size_t index = 0; index < blocks.size(); ++index) {
      const std::vector<float> values = whole_block(gradients[index]);
      blocks[index].recorded.insert(blocks[index].recorded.end(), values.begin(), values.end());
    }
  }
  for (SampledBlock& block : blocks) {
    if (std::ssize(block.recorded) < run::kFewestStepsToResample * kBlock ||
        std::ranges::all_of(block.recorded, [](float value) { return value == 0; }))
      block.recorded.clear();
  }
  return blocks;
}

}  // namespace

std::vector<float> whole_block(std::span<const float> values) {
  if (values.empty() || !std::ranges::all_of(values, [](float x) { return std::isfinite(x); }))
    return {};
  std::vector<float> block;
  while (block.size() < kBlock) block.insert(block.end(), values.begin(), values.end());
  block.resize(kBlock);
  return block;
}

Evidence evidence_of_trace(const std::string& folder) {
  const auto replay = std::make_shared<const Replay>(folder);
  Evidence evidence;
  evidence.kind = "trace";
  evidence.place = folder;
  evidence.settings = replay->settings();
  evidence.model.inputs = replay->model()->inputs;
  find_peak_lr(replay->trace(), evidence);
  const std::map<std::string, size_t> positions = find_tensors(*replay, evidence);
  std::vector<size_t> tensors;
  for (size_t index = 0; index < replay->tensors().size(); ++index) {
    const Replay::Tensor& tensor = replay->tensors()[index];
    if (!positions.contains(tensor.name)) continue;
    evidence.parts.push_back({positions.at(tensor.name), tensor.extent->saved()});
    tensors.push_back(index);
  }
  evidence.most_blocks =
      std::min(evidence.most_blocks,
               kMostRecordedValues / kBlock / std::min(replay->steps(), kMostStepsRead));
  evidence.read = [replay, tensors](std::span<const BlockPlace> places) {
    return read_recorded_blocks(*replay, tensors, places);
  };
  evidence.description =
      fmt::format("the trace {}: the gradients of {} up to step {}, on {}", quote(folder),
                  counted(replay->steps(), "recorded step"),
                  with_commas(replay->iteration_of(static_cast<size_t>(replay->steps() - 1))),
                  counted(replay->model()->elements(), "element"));
  if (replay->steps() < run::kFewestStepsToResample)
    evidence.notes.push_back(fmt::format("record at least {} steps: fewer cannot be resampled",
                                         run::kFewestStepsToResample));
  const std::filesystem::path second = std::filesystem::path(folder) / "optimizer-2";
  if (std::error_code ignored; std::filesystem::is_directory(second, ignored))
    evidence.notes.push_back(
        fmt::format("this is for the job's first optimizer; for the next, give {} as the trace",
                    quote(second.string())));
  return evidence;
}

}  // namespace optbench::advise
