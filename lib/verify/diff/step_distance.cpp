#include "lib/verify/diff/step_distance.h"

#include "lib/verify/bounds/step_bound.h"
#include "lib/verify/checks/norm_verdict.h"

namespace optbench::verify {
namespace {

// A norm that no trainer reported, and that is this near to max_norm, was taken after clipping.
constexpr double kNearMaxNorm = 0.01;

bool is_norm_after_clipping(const subject::StepHeader& header, std::optional<double> norm) {
  return header.max_norm > 0 && !header.report.grad_norm &&
         (!norm || std::fabs(*norm / header.max_norm - 1) < kNearMaxNorm);
}

DType coarsest_in(const subject::TraceFile& file, const subject::TensorRecord& tensor) {
  DType coarsest = coarser_of(file.compute, tensor.storage.grad);
  for (const std::optional<SlotFormat>& format : tensor.storage.slots.items) {
    if (format) coarsest = coarser_of(coarsest, format->dtype);
  }
  return coarsest;
}

// Settings that a comparison of bits need not look at, since they show in the results.
std::optional<SettingPair> differing_arrangement(const ShardPair& shards) {
  const subject::StepHeader& a = shards.first.header;
  const subject::StepHeader& b = shards.second.header;
  if (!a.updates(shards.in_first)) return std::nullopt;
  const Storage& x = shards.first_tensor().storage;
  const Storage& y = shards.second_tensor().storage;
  // A remainder master has fp32's values, so only the dtypes are compared.
  const auto dtype_of = [](const Storage& storage, Slot slot) {
    return storage.has(slot) ? Json(traits(storage.format(slot).dtype).name) : Json();
  };
  std::vector<SettingPair> settings{
      {"max_norm", static_cast<float>(a.max_norm), static_cast<float>(b.max_norm)},
      {"edited", a.edited, b.edited},
      {"the weight's format", dtype_of(x, x.weight()), dtype_of(y, y.weight())}};
  for (const Slot slot : kMoments)
    settings.push_back(
        {"the format of " + std::string(name_of(slot)), dtype_of(x, slot), dtype_of(y, slot)});
  for (const SettingPair& setting : settings) {
    if (setting.first != setting.second) return setting;
  }
  return std::nullopt;
}

struct TensorSums {
  double length = 0;
  PairSums gradient;
  PairSums weight;
  PerSlot<PairSums> moments = {};
};

// Adds the weights and the moments that the step begins with.
void add_state(const ShardPair& shards, ThreadPool& pool, TensorSums& sums) {
  using subject::TraceArray;
  const subject::TensorRecord& tensor = shards.second_tensor();
  sums.length = static_cast<double>(element_count(tensor.extent->shape()));
  sums.weight += sum_pair(shards, TraceArray::before(Slot::master), pool);
  for (const Slot slot : kMoments) {
    if (tensor.storage.has(slot))
      sums.moments[slot] += sum_pair(shards, TraceArray::before(slot), pool);
  }
}

}  // namespace

StepDistance::StepDistance(const TracePair& traces, int64_t iteration,
                           const std::array<std::optional<double>, 2>& norms, ThreadPool& pool)
    : step(iteration) {
  const auto& [first_norm, second_norm] = norms;
  std::map<std::string, TensorSums> tensors;
  unpaired = traces.visit(step, [&](const ShardPair& shards) {
    const subject::StepHeader& a = shards.first.header;
    const subject::StepHeader& b = shards.second.header;
    const subject::TensorRecord& tensor = shards.second_tensor();
    std::optional<SettingPair> setting = differing_setting(shards);
    if (!setting) setting = differing_arrangement(shards);
    if (setting && other_setting.empty()) other_setting = setting->text(tensor.name);
    coarsest = {coarser_of(coarsest[0], coarsest_in(shards.first, shards.first_tensor())),
                coarser_of(coarsest[1], coarsest_in(shards.second, tensor))};

    TensorSums& sums = tensors[tensor.name];
    add_state(shards, pool, sums);
    if (!a.updates(shards.in_first) || !b.updates(shards.in_second)) return;
    std::array<double, 2> scales{a.grad_scale, b.grad_scale};
    if (is_norm_after_clipping(a, norms[0]) || is_norm_after_clipping(b, norms[1])) {
      hides_factor = true;
    } else {
      scales[0] /= clip_factor(a.max_norm, norms[0].value_or(0));
      scales[1] /= clip_factor(b.max_norm, norms[1].value_or(0));
    }
    sums.gradient += sum_pair(shards, {}, pool, scales);
  });

  for (const auto& [name, sums] : tensors) {
    weights += sums.weight.scaled_to(sums.length);
    for (const Slot slot : kMoments) moments[slot] += sums.moments[slot].scaled_to(sums.length);
    if (sums.gradient.count > 0) gradient += gradients[name] = sums.gradient.scaled_to(sums.length);
  }
  if (first_norm && second_norm && !hides_factor)
    norm_ratio = *first_norm == *second_norm ? 1 : *second_norm / *first_norm;
}

}  // namespace optbench::verify
