#pragma once

#include "lib/subject/foreign_subject.h"

namespace optbench::subject {

// A base for a subject that exposes its tensors as fp32 arrays on the host. If its kernel runs on a
// device, `update` must copy the arrays there and back.
class HostSubject : public Subject {
 public:
  struct Tensor {
    const TensorRecord* record = nullptr;
    std::vector<float> grad;  // still multiplied by the loss scale, and not clipped
    bool has_grad = false;
    PerSlot<std::vector<float>> state;  // empty where the storage has no such slot
    int64_t updates = 0;                // for the subject's own use
  };

  // Throws Unsupported for a case that varies memory formats or alignment, which these arrays hide.
  explicit HostSubject(const SubjectRequest& request);

  void read_state(size_t tensor, Slot slot, int64_t begin, std::span<float> values) const final;
  void write_weights(size_t tensor, int64_t begin, std::span<const float> values) final;
  void write_gradient(size_t tensor, int64_t begin, std::span<const float> values) final;
  void set_settings(const StepSettings& settings) final { settings_ = settings; }
  StepReport step(const Closure& closure) final;
  // Times `update` by the host's clock, copies included. Override this to time a device's kernel.
  std::optional<StepTimes> repeat_step() override;
  // start and reload both set the masters to the parameters.
  void start() override;
  void reload(const WeightsOf& weights) override;

 protected:
  // Must skip a step whose gradient norm is not finite, and must report the norm if it clips.
  virtual StepReport update(const StepSettings& settings) = 0;

  std::vector<Tensor> tensors_;

 private:
  StepSettings settings_;
  bool keeps_gradients_;
};

}  // namespace optbench::subject
