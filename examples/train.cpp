// Fits a line with the library alone: groups, a schedule, loss scaling, a closure and a checkpoint.
#include <cmath>
#include <cstdio>
#include <random>
#include <vector>

#include "lib/backend/cpu_backend.h"
#include "lib/core/temporary_folder.h"
#include "lib/optim/grouping.h"
#include "lib/optim/optimizer.h"

namespace {

using namespace optbench;

constexpr int64_t kInputs = 64;
constexpr int64_t kSteps = 400;

// y = w . x + b, where the truth is w[i] = sin(i) and b = 0.5.
struct Line {
  std::vector<float> weight = std::vector<float>(kInputs);
  std::vector<float> weight_grad = std::vector<float>(kInputs);
  float bias = 0;
  float bias_grad = 0;

  double accumulate_gradients(int64_t step, double loss_scale) {
    constexpr int kBatch = 32;
    std::mt19937 generator(static_cast<uint32_t>(step));
    std::normal_distribution<float> normal;
    std::vector<float> x(kInputs);
    double loss = 0;
    for (int sample = 0; sample < kBatch; ++sample) {
      float error = bias - 0.5F;
      for (size_t i = 0; i < x.size(); ++i) {
        x[i] = normal(generator);
        error += (weight[i] - std::sin(static_cast<float>(i))) * x[i];
      }
      const auto slope = static_cast<float>(2 * error / kBatch * loss_scale);
      for (size_t i = 0; i < x.size(); ++i) weight_grad[i] += slope * x[i];
      bias_grad += slope;
      loss += error * error / kBatch;
    }
    return loss;
  }
};

optim::Optimizer optimizer_for(Line& line) {
  const optim::Grouping grouping = optim::group_parameters(
      {{"line.weight",
        {1, kInputs},
        DType::fp32,
        line.weight.data(),
        DType::fp32,
        line.weight_grad.data()},
       {"line.bias", {1}, DType::fp32, &line.bias, DType::fp32, &line.bias_grad}},
      {.values = {.lr = 0.05, .beta2 = 0.95, .weight_decay = 0.001}});
  return {backend::make_cpu_backend(),
          grouping.parameters,
          grouping.groups,
          {.formats = {.exp_avg = DType::bf16, .exp_avg_sq = DType::bf16},
           .step = {
               .max_grad_norm = 1,
               .loss_scaling = {.scale = 1024, .dynamic = true},
               .schedule = {.style = LrStyle::cosine, .warmup_steps = 10, .decay_steps = kSteps}}}};
}

double train(Line& line, optim::Optimizer& optimizer, int64_t until) {
  optim::StepResult result;
  while (optimizer.applied_steps() < until) {
    const int64_t step = optimizer.applied_steps();
    optimizer.zero_grad(/*set_to_none=*/false);
    result = optimizer.step(
        [&](double loss_scale) { return line.accumulate_gradients(step, loss_scale); });
    if (step % 50 == 0)
      std::printf("step %3d  loss %.6f  norm %.4f\n", static_cast<int>(step), result.loss.value(),
                  result.grad_norm.value());
  }
  return result.loss.value();
}

}  // namespace

int main() {
  Line line;
  const TemporaryFolder folder;
  optim::Optimizer first = optimizer_for(line);
  train(line, first, kSteps / 2);
  first.save_parameter_state(folder.path() / "optimizer.safetensors");

  optim::Optimizer resumed = optimizer_for(line);
  resumed.load_parameter_state(folder.path() / "optimizer.safetensors");
  const double loss = train(line, resumed, kSteps);
  std::printf("final loss %.6f\n", loss);
  return loss < 1e-3 ? 0 : 1;
}
