// A checkpoint in memory, copied from a run of the library's optimizer, for tests to spoil.
#pragma once

#include <cmath>
#include <random>

#include "lib/backend/cpu_backend.h"
#include "lib/step/checkpoint/checkpoint.h"
#include "tests/support/device_model.h"

namespace optbench::test {

// The gradient of an element at a step, counted from 1. `noise` is a standard normal draw.
using GradientAt = std::function<float(int64_t step, size_t element, float noise)>;

inline float noisy_gradient(int64_t /*step*/, size_t element, float noise) {
  return noise * std::exp2(-static_cast<float>(element % 12));
}

// Three tensors, "p0" to "p2", of which the first two have one length.
class ShortRun {
 public:
  static constexpr size_t kLength = 300;

  explicit ShortRun(const Hyperparameters& group = {}, const Precision& formats = {},
                    GradientAt gradient = &noisy_gradient, unsigned seed = 1)
      : values(group),
        precision(formats),
        model_(backend::make_cpu_backend({1, ""})),
        gradient_(std::move(gradient)),
        random_(seed) {
    for (const size_t length : {kLength, kLength, size_t{40}}) {
      std::vector<float> weights(length);
      for (float& weight : weights) weight = static_cast<float>(random_() % 64) / 64 - 0.5F;
      model_.add(weights, std::vector<float>(length), precision.param);
    }
    optimizer.emplace(model_.optimizer(values, {.formats = precision.state}));
  }

  ShortRun& step(int count) {
    for (int done = 0; done < count; ++done) {
      ++steps;
      for (size_t tensor = 0; tensor < model_.parameters().size(); ++tensor) {
        std::vector<float> grad(static_cast<size_t>(model_.parameters()[tensor].shape[0]));
        for (size_t i = 0; i < grad.size(); ++i) grad[i] = gradient_(steps, i, normal_(random_));
        model_.set_gradient(tensor, grad);
      }
      optimizer->step();
    }
    return *this;
  }

  Hyperparameters values;
  Precision precision;
  int64_t steps = 0;
  std::optional<optim::Optimizer> optimizer;

 private:
  DeviceModel model_;
  GradientAt gradient_;
  std::mt19937 random_;
  std::normal_distribution<float> normal_;
};

class HeldCheckpoint final : public subject::Checkpoint {
 public:
  explicit HeldCheckpoint(const ShortRun& run) {
    const Storage storage = storage_of(run.precision, run.values);
    const optim::Optimizer& optimizer = run.optimizer.value();
    index_.groups.emplace_back().values = run.values;
    index_.counts.push_back({"global_step", run.steps, subject::OtherCount::Relation::equal, {}});
    for (size_t at = 0; at < 3; ++at) {
      const optim::Parameter& parameter = optimizer.parameter(at);
      index_.tensors.push_back({parameter.name, true, parameter.shape, 0, run.steps, {}});
      index_.model_order.push_back(parameter.name);
      for (const Slot slot : kSlots) {
        if (!storage.has(slot)) continue;
        const SlotFormat& format = storage.format(slot);
        index_.tensors.back().arrays.push_back({std::string(name_of(slot)), slot, parameter.shape,
                                                format.dtype, format, std::ssize(arrays_)});
        arrays_.push_back(state_of(optimizer, at, slot));
      }
    }
  }

  subject::CheckpointIndex& listing() { return index_; }
  subject::SavedArray& array(size_t tensor, Slot slot) {
    return *std::ranges::find(index_.tensors.at(tensor).arrays, std::optional(slot),
                              &subject::SavedArray::slot);
  }
  std::vector<float>& values(size_t tensor, Slot slot) {
    return arrays_.at(static_cast<size_t>(array(tensor, slot).id));
  }
  void remove(size_t tensor, Slot slot) {
    std::erase_if(index_.tensors.at(tensor).arrays,
                  [&](const auto& one) { return one.slot == slot; });
  }

  // As a plain torch.save file has it: the moments under positions, and the weights apart.
  void forget_names() {
    std::vector<subject::SavedTensor>& tensors = index_.tensors;
    for (size_t at = 0, count = tensors.size(); at < count; ++at) {
      tensors.push_back(
          {tensors[at].name, true, tensors[at].shape, {}, {}, {array(at, Slot::param)}});
      remove(at, Slot::param);
      tensors[at].name = "#" + std::to_string(at);
      tensors[at].has_exact_name = false;
    }
  }

  std::vector<std::span<const float>> read(std::span<const subject::ArrayRange> ranges) override {
    std::vector<std::span<const float>> parts;
    for (const subject::ArrayRange& range : ranges)
      parts.emplace_back(
          std::span(arrays_.at(static_cast<size_t>(range.array->id)))
              .subspan(static_cast<size_t>(range.first), static_cast<size_t>(range.count)));
    return parts;
  }

 private:
  std::vector<std::vector<float>> arrays_;
};

// Formats of the weights and of both moments, from the finest to the coarsest.
inline std::vector<Precision> some_precisions() {
  const auto with = [](StateFormats state) { return Precision{.state = state}; };
  return {{.param = DType::fp32, .state = {}},
          with({.master = MasterFormat::remainder}),
          with({.master = MasterFormat::fp16, .exp_avg = DType::bf16, .exp_avg_sq = DType::bf16}),
          with({.master = MasterFormat::none,
                .exp_avg = DType::bf16,
                .exp_avg_sq = DType::bf16,
                .rounding = Rounding::stochastic}),
          with({.exp_avg = DType::fp16, .exp_avg_sq = DType::fp16}),
          with({.exp_avg = DType::fp8, .exp_avg_sq = DType::bf16, .block = 32}),
          with({.exp_avg = DType::fp8, .exp_avg_sq = DType::fp8, .block = 128}),
          with({.master = MasterFormat::kahan,
                .exp_avg = DType::codebook,
                .exp_avg_sq = DType::codebook})};
}

// Noise; the gradients that bring |m|/sqrt(v) to its limit; and rare ones that fade to nothing.
inline std::vector<GradientAt> hard_gradients(const Hyperparameters& values) {
  return {&noisy_gradient,
          [=](int64_t step, size_t element, float) {
            return static_cast<float>(1e-6 * static_cast<double>(1 + element % 7) *
                                      std::pow(values.beta2 / values.beta1, step));
          },
          [](int64_t step, size_t element, float noise) {
            return element % 16 != static_cast<size_t>(step - 1) % 16
                       ? 0
                       : noise * std::exp2(-static_cast<float>(element % 100));
          }};
}

}  // namespace optbench::test
