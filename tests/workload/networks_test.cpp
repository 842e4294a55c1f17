#include "lib/workload/networks.h"

#include <gmock/gmock.h>

#include <cmath>
#include <numeric>

#include "lib/workload/gradient_tree.h"
#include "lib/workload/weights.h"
#include "tests/support/dot.h"
#include "tests/support/run_case.h"

namespace optbench::test {
namespace {

using Tensors = std::vector<std::vector<float>>;

// Larger than at the start of training, so that the nonlinearities matter.
Tensors weights_of(const std::string& name, uint64_t seed) {
  workload::Model model = workload::load_model(name);
  Tensors tensors;
  for (workload::TensorSpec& tensor : model.tensors) {
    tensor.constant.reset();
    std::vector<float>& values = tensors.emplace_back(element_count(tensor.shape));
    workload::Weights(model, workload::WeightPattern::model, seed)
        .fill(tensors.size() - 1, 0, values);
    for (float& value : values) value *= tensor.shape.size() == 1 ? 40 : 10;
  }
  return tensors;
}

struct Outcome {
  double loss;
  Tensors gradients;
};

Outcome run(const std::string& name, const Tensors& weights, const Fp8Recipe& recipe = {}) {
  const std::unique_ptr<workload::GradientSource> network = workload::make_network(name, {recipe});
  const auto read = [&](size_t tensor, std::span<float> values) {
    std::copy(weights[tensor].begin(), weights[tensor].end(), values.begin());
  };
  Outcome outcome{network->prepare(1, read).value(), weights};
  for (size_t tensor = 0; tensor < weights.size(); ++tensor)
    network->fill_leaf(1, tensor, {}, {}, outcome.gradients[tensor]);
  return outcome;
}

TEST(Networks, GradientsEqualFiniteDifferences) {
  constexpr float kNudge = 0.01F;
  for (const std::string name : {"linear", "mlp"}) {
    const Tensors weights = weights_of(name, 0);
    const Outcome exact = run(name, weights);
    for (size_t tensor = 0; tensor < weights.size(); ++tensor) {
      const std::vector<float>& gradient = exact.gradients[tensor];
      const double norm = std::sqrt(dot(gradient, gradient));
      // Along the gradient, which shows a wrong size, and at random, which shows a missing term.
      for (std::vector<float> direction :
           {gradient, weights_of(name, 1)[tensor], weights_of(name, 2)[tensor]}) {
        const auto length = static_cast<float>(std::sqrt(dot(direction, direction)));
        for (float& value : direction) value /= length;
        const auto loss_at = [&](float distance) {
          Tensors moved = weights;
          for (size_t i = 0; i < direction.size(); ++i) moved[tensor][i] += distance * direction[i];
          return run(name, moved).loss;
        };
        EXPECT_NEAR((loss_at(kNudge) - loss_at(-kNudge)) / (2 * kNudge), dot(gradient, direction),
                    2e-4 * norm)
            << name << " " << tensor;
      }
    }
  }
}

TEST(Networks, ChunksAndMicrobatchesAddUpToThePlainGradient) {
  for (const std::string name : {"linear", "mlp"}) {
    for (const bool per_token : {false, true}) {
      const Tensors weights = weights_of(name, 0);
      const auto read = [&](size_t tensor, std::span<float> values) {
        std::ranges::copy(weights[tensor], values.begin());
      };
      const auto plain = workload::make_network(name, {.batching = {1, per_token}});
      const auto cut = workload::make_network(
          name, {.batching = {11, per_token}, .is_chunked = true, .sequence_parallel = true});
      const double loss = plain->prepare(1, read).value();
      // The linear loss is 800 outputs of about 2 that cancel, so its rounding scales with those.
      EXPECT_NEAR(cut->prepare(1, read).value(), loss,
                  1e-5 * (name == "linear" ? 2 * std::sqrt(800) : loss));
      for (size_t tensor = 0; tensor < weights.size(); ++tensor) {
        const auto gradient_of = [&](const workload::GradientSource& network) {
          workload::GradientTree tree(network);
          tree.sum_all({1, tensor, {}, weights[tensor].size()});
          return std::vector(tree.stored().begin(), tree.stored().end());
        };
        const std::vector<float> expected = gradient_of(*plain);
        EXPECT_THAT(
            gradient_of(*cut),
            testing::Pointwise(testing::FloatNear(1e-5F * std::ranges::max(expected)), expected));
      }
    }
  }
}

TEST(Networks, EachRecipeDisturbsTheGradientByAboutItsRounding) {
  const Tensors weights = weights_of("mlp", 0);
  const std::vector<float> exact = run("mlp", weights).gradients[2];
  const auto error = [&](const Fp8Recipe& recipe) {
    std::vector<float> difference = run("mlp", weights, recipe).gradients[2];
    for (size_t i = 0; i < exact.size(); ++i) difference[i] -= exact[i];
    return std::sqrt(dot(difference, difference) / dot(exact, exact));
  };
  for (const Fp8Scaling scaling :
       {Fp8Scaling::tensorwise, Fp8Scaling::blockwise, Fp8Scaling::mxfp8}) {
    EXPECT_THAT(error({scaling}), testing::AllOf(testing::Gt(0.02), testing::Lt(0.2)));
    EXPECT_GT(error({scaling, true}), error({scaling}));
  }
}

TEST(Networks, TheMlpLearnsAndAPoorFormatShowsInItsLoss) {
  const std::string words =
      "grads=backprop steps=60 lr=0.01 checks=step,convergence max_loss_gap=0.01 backend=cpu ";
  const test::Run good(words);
  EXPECT_NEAR(good.result().findings.training.value().first_loss, std::log(96), 0.02);
  EXPECT_LT(good.result().findings.training.value().final_loss, 2);
  EXPECT_EQ(good.check("convergence").status, verify::Status::pass);
  EXPECT_FALSE(good.result().digest.has_value());
  EXPECT_EQ(test::Run(words + "main_grads_dtype=fp16 loss_scale=1e-7").check("convergence").status,
            verify::Status::fail);
  EXPECT_EQ(test::Run(words + "lr=1e-7 steps=5").check("convergence").status, verify::Status::skip);
}

}  // namespace
}  // namespace optbench::test
