#include "benchmarks/step_cases.h"

#include <algorithm>

#include "lib/reference/rounding.h"
#include "lib/workload/gradients.h"
#include "lib/workload/weights.h"

namespace optbench::benchmarks {
namespace {

// The value that `share` of the samples are below.
double quantile(std::vector<double> samples, double share) {
  std::sort(samples.begin(), samples.end());
  return samples.at(static_cast<size_t>(share * static_cast<double>(samples.size() - 1)));
}

}  // namespace

const std::vector<StepCase>& step_cases() {
  constexpr DType kF32 = DType::fp32;
  constexpr DType kB16 = DType::bf16;
  constexpr DType kF8 = DType::fp8;
  static const std::vector<StepCase> cases{
      {"all_fp32", {kF32, kF32, {}}},
      {"all_fp32_clipped", {kF32, kF32, {}}, true},
      {"all_fp32_sgd", {kF32, kF32, {}}, false, {.algorithm = Algorithm::sgd}},
      {"fp32_moments", {kB16, kB16, {}}},
      {"bf16_moments", {kB16, kB16, {MasterFormat::fp32, kB16, kB16}}},
      {"remainder_bf16_moments", {kB16, kB16, {MasterFormat::remainder, kB16, kB16}}},
      {"fp8_moments_block_128", {kB16, kB16, {MasterFormat::fp32, kF8, kF8, 128}}},
      {"fp8_moments_per_tensor", {kB16, kB16, {MasterFormat::fp32, kF8, kF8}}}};
  return cases;
}

double bytes_per_element(const StepCase& step) {
  const Storage storage = storage_of(step.precision, step.rule);
  size_t bytes = byte_size(storage.grad, step.clips ? 2 : 1);
  for (const Slot slot : kSlots) {
    if (!storage.has(slot)) continue;
    const bool only_written =
        slot == Slot::param && storage.has(Slot::master) && !storage.format(Slot::master).split;
    bytes += storage.format(slot).code_bytes(only_written ? 1 : 2);
  }
  return static_cast<double>(bytes);
}

Gpt2Step::Gpt2Step(const std::shared_ptr<backend::Backend>& backend, const StepCase& step) {
  const workload::Model model = workload::load_model("gpt2");
  const workload::Weights weights(model, workload::WeightPattern::model, 0);
  const workload::Gradients gradients(model, workload::GradientPattern::noise, 0, 1);
  elements_ = model.elements();
  std::vector<float> values;
  const auto upload = [&](DType dtype) {
    reference::round_nearest(dtype, values);
    std::vector<std::byte> codes(byte_size(dtype, std::ssize(values)));
    pack_exact(dtype, values, codes.data());
    std::byte* data = buffers_.emplace_back(backend->allocate(codes.size())).get();
    backend->upload(codes.data(), codes.size(), data);
    return data;
  };
  std::vector<optim::Parameter> parameters;
  for (const workload::TensorSpec& tensor : model.tensors) {
    values.resize(static_cast<size_t>(element_count(tensor.shape)));
    weights.fill(parameters.size(), 0, values);
    std::byte* data = upload(step.precision.param);
    gradients.fill(1, parameters.size(), 0, values);
    parameters.push_back({tensor.name, tensor.shape, step.precision.param, data,
                          step.precision.grad, upload(step.precision.grad)});
  }
  const optim::Options options{step.precision.state, {step.clips ? 0.25 : 0, step.clips}};
  optimizer_ = std::make_unique<optim::Optimizer>(backend, parameters,
                                                  std::vector{ParamGroup{step.rule}}, options);
  optimizer_->step();  // touches every page
}

void measure_rounds(benchmark::State& state, double roofline_bytes, double traffic_share,
                    const std::function<Round()>& time_round) {
  std::vector<double> fractions;
  std::vector<double> limits;
  while (state.KeepRunning()) {
    const Round round = time_round();
    limits.push_back(round.roofline);
    fractions.push_back(round.roofline * traffic_share / round.step);
    state.SetIterationTime(round.step);
  }
  state.counters["roofline_fraction"] = quantile(fractions, 0.5);
  state.counters["lower_quartile"] = quantile(fractions, 0.25);
  state.counters["upper_quartile"] = quantile(fractions, 0.75);
  state.counters["roofline_GB/s"] = roofline_bytes / quantile(limits, 0.5) / 1e9;
}

}  // namespace optbench::benchmarks
