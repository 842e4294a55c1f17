#include "lib/run/drift_probe.h"

#include <fmt/format.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <tuple>

#include "lib/core/errors.h"
#include "lib/core/text.h"
#include "lib/reference/rounding.h"
#include "lib/suite/case_plan.h"

namespace optbench::run {
namespace {

using workload::Model;
using workload::TensorSpec;

// A whole number of any format's blocks.
constexpr int64_t kProbeBlock = 256;
constexpr int64_t kUsualProbeTensor = 16384;
// An iteration's cost grows with the cube of a matrix's side. A square is the shape whose smallest
// singular values are the nearest to a format's noise.
constexpr int64_t kProbeMatrixSide = 64;
constexpr int64_t kMostReplayedElements = int64_t{1} << 19;
// Elements times steps. A probe shrinks to keep to the first, some seconds of one core, and is not
// run if it cannot keep to the second.
constexpr int64_t kUsualProbeWork = int64_t{1} << 28;
constexpr int64_t kMostProbeWork = int64_t{1} << 31;

// The case's values, without those that cannot change what its formats lose. A probe has one rank,
// since a scale for a whole tensor covers at least the range that a rank's piece would. Cases that
// differ only in their layout therefore share a probe.
suite::AxisValues probe_values(const suite::Case& test, const std::string& grads, int64_t steps) {
  const suite::CaseConfig& config = test.config;
  suite::AxisValues values = test.values;
  const auto reset = [&](const std::string& name) {
    values[name] = suite::find_axis(name)->fallback;
  };
  for (const suite::Axis& axis : suite::axes()) {
    if (axis.section == "Topology" && axis.sets.empty()) reset(axis.name);
  }
  for (const char* name : {"low_memory", "view_offset", "checkpoint", "reload_model_params",
                           "restart_memory_format", "fp8_param_gather", "max_loss_gap"})
    reset(name);
  // A 16-bit gradient is rounded again with each microbatch that is added to it.
  if (config.precision.grad != DType::fp32) {
    values["microbatches"] = std::to_string(config.batching().microbatches);
    values["calculate_per_token_loss"] = test.values.at("calculate_per_token_loss");
  }
  if (config.fault == nullptr || config.tests_library()) reset("fault");
  // The reference's bits are the same on every back end.
  if (config.promises().reference_bits) values["backend"] = "cpu";
  values["checks"] = "drift";
  values["grads"] = grads;
  values["steps"] = std::to_string(steps);
  return values;
}

int64_t longest_probe_tensor(const suite::CaseConfig& config, int64_t steps) {
  // One scale for a tensor loses more, the more elements it covers, since their range grows. A
  // short probe can afford to show more of that.
  constexpr int64_t kWorkForRange = int64_t{1} << 23;
  const auto for_range =
      static_cast<int64_t>(has_tensor_scaled_moment(config)
                               ? std::bit_floor(static_cast<uint64_t>(kWorkForRange / steps))
                               : 0);
  return std::min(kUsualProbeWork / steps,
                  std::clamp(for_range, kUsualProbeTensor, 4 * kUsualProbeTensor));
}

// A tensor of `length` elements with the name and the kind of shape of `source`, so that it falls
// into the same group. Stored weights are taken in blocks, evenly spread.
TensorSpec probe_tensor(const TensorSpec& source, int64_t length, bool is_orthogonalised) {
  TensorSpec tensor = source;
  tensor.shape = source.shape.size() > 1 ? Shape{length / kProbeBlock, kProbeBlock} : Shape{length};
  if (is_orthogonalised && source.shape.size() > 1)
    tensor.shape = {length / kProbeMatrixSide, kProbeMatrixSide};
  if (!source.file) return tensor;
  const int64_t size = element_count(source.shape);
  std::vector<float> weights(static_cast<size_t>(length));
  for (int64_t done = 0; done < length;) {
    const int64_t first = size / length * done % size;
    const int64_t count = std::min({kProbeBlock, size - first, length - done});
    source.file->read_floats(
        source.file->tensors().at(source.name), first,
        std::span(weights).subspan(static_cast<size_t>(done), static_cast<size_t>(count)));
    done += count;
  }
  tensor.read = [weights = std::move(weights)](int64_t first, std::span<float> values) {
    std::copy_n(weights.begin() + first, values.size(), values.begin());
  };
  return tensor;
}

// The mean magnitude of a stored tensor's first weights; 0 for one that is not stored.
double weight_size(const TensorSpec& tensor) {
  if (!tensor.file) return 0;
  std::vector<float> first(static_cast<size_t>(std::min(element_count(tensor.shape), kProbeBlock)));
  tensor.file->read_floats(tensor.file->tensors().at(tensor.name), 0, first);
  double sum = 0;
  for (const float weight : first) sum += std::fabs(weight);
  return sum / static_cast<double>(first.size());
}

// One tensor for each group and format of the case, in the groups' proportions. Where the weights
// are `lossy`, also a block of the group's tensor with the largest weights, whose updates are the
// first to be lost.
Model probe_model(const Model& model, const suite::CasePlan& plan, int64_t longest, bool lossy) {
  struct Group {
    const TensorSpec* largest = nullptr;
    const TensorSpec* heaviest = nullptr;
    double weight = 0;
    int64_t elements = 0;
  };
  std::map<std::tuple<size_t, bool, bool>, Group> groups;
  int64_t most = 0;
  for (size_t index = 0; index < model.tensors.size(); ++index) {
    const int64_t size = element_count(model.tensors[index].shape);
    if (plan.tensors[index].frozen || size == 0) continue;
    Group& group = groups[{plan.tensors[index].group, plan.recipe.intermittent[index],
                           plan.library.roles[index].keeps_fp32_state}];
    if (group.largest == nullptr || size > element_count(group.largest->shape))
      group.largest = &model.tensors[index];
    if (const double weight = lossy ? weight_size(model.tensors[index]) : 0; weight > group.weight)
      std::tie(group.heaviest, group.weight) = std::pair(&model.tensors[index], weight);
    most = std::max(most, group.elements += size);
  }
  const auto is_orthogonalised = [&](size_t group) {
    return rule_of(plan.recipe.groups[group].values).reach == Reach::matrix;
  };
  for (const auto& entry : groups) {
    if (is_orthogonalised(std::get<0>(entry.first)))
      longest = std::min(longest, kProbeMatrixSide * kProbeMatrixSide);
  }
  Model probe;
  for (const auto& [key, group] : groups) {
    const bool is_matrix = is_orthogonalised(std::get<0>(key));
    const double share = static_cast<double>(group.elements) / static_cast<double>(most);
    const int64_t blocks = std::llround(share * static_cast<double>(longest) / kProbeBlock);
    probe.tensors.push_back(
        probe_tensor(*group.largest, std::max<int64_t>(blocks, 1) * kProbeBlock, is_matrix));
    if (group.heaviest != nullptr && group.heaviest != group.largest)
      probe.tensors.push_back(probe_tensor(*group.heaviest, kProbeBlock, is_matrix));
  }
  return probe;
}

// Synthetic gradients have a fixed norm, so each of a probe's is larger than one of a large model.
// A fixed loss scale is lowered to match, so that fp16 gradients underflow as that model's would.
void match_gradient_range(const suite::Case& test, suite::Case& probe) {
  LossScaling& scaling = probe.config.loss_scaling;
  const double ratio =
      static_cast<double>(probe.model->elements()) / static_cast<double>(test.model->elements());
  if (probe.config.precision.grad == DType::fp16 && !scaling.dynamic && ratio < 1)
    scaling.scale *= reference::binade(std::sqrt(2 * ratio));  // the nearest power of two
}

}  // namespace

bool has_tensor_scaled_moment(const suite::CaseConfig& config) {
  return std::ranges::any_of(config.storages(), [](const Storage& storage) {
    return std::ranges::any_of(kMoments, [&](Slot slot) {
      return storage.has(slot) && storage.format(slot).scaled_per_tensor();
    });
  });
}

bool has_lossy_weights(const suite::CaseConfig& config) {
  const Storage storage = config.usual_storage();
  return !storage.format(storage.weight()).lossless();
}

suite::Case probe_of(const suite::Case& test, const std::string& grads, int64_t steps,
                     ProbeCache& cache, bool keeps_lr_constant) {
  suite::Case probe;
  probe.values = probe_values(test, grads, steps);
  if (keeps_lr_constant) probe.values["lr_decay_style"] = "constant";
  probe.id = suite::id_of("probe", probe.values);
  probe.config = suite::config_of(probe.values);
  probe.config.threads = test.config.has_ranks() ? 1 : test.config.threads;
  probe.steps = steps;
  if (test.config.replay) {
    const int64_t elements = std::min(kUsualProbeWork / steps, kMostReplayedElements);
    probe.config.replay =
        cache.thinned_replays.get(fmt::format("{} {}", elements, test.config.trace), [&] {
          return std::make_shared<const subject::Replay>(test.config.replay->thinned(elements));
        });
    probe.model = probe.config.replay->model();
  } else if (probe.config.grads) {
    probe.model = std::make_shared<Model>(
        probe_model(*test.model, suite::plan_case(probe.config, *test.model, steps),
                    longest_probe_tensor(probe.config, steps), has_lossy_weights(probe.config)));
    match_gradient_range(test, probe);
  } else {
    probe.model = test.model;  // a trained network is small already
  }
  if (probe.model->elements() > kMostProbeWork / steps)
    throw InputError(fmt::format("it needs {}, which is too many to take unasked; give --steps {}",
                                 counted(steps, "step"), steps));
  return probe;
}

}  // namespace optbench::run
