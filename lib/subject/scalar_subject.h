// A plain optimizer built on the reference's arithmetic, which the checks treat as a third party's.
// Most faults are planted in it, and without one it is the control that must pass.
#pragma once

#include "lib/subject/host_subject.h"

namespace optbench::subject {

// One tensor's share of a step.
struct ScalarWork {
  HostSubject::Tensor* tensor;
  reference::Update update;
  size_t length;                 // only the first `length` elements are updated
  reference::Position position;  // keys its stochastic rounding

  const TensorRecord& record() const { return *tensor->record; }
  std::vector<float>& state(Slot slot) const { return tensor->state[slot]; }
};

// What a step is about to do.
struct ScalarPlan {
  const StepSettings& settings;
  std::vector<ScalarWork> work;  // one for each tensor that has a gradient
  StepReport report;
  bool applies = true;
  bool is_resumed = false;
};

// Hooks that plant a fault in the scalar subject. Each may be null.
struct ScalarChanges {
  void (*declare)(TensorRecord& tensor) = nullptr;
  void (*start)(std::vector<HostSubject::Tensor>& tensors) = nullptr;
  void (*plan)(ScalarPlan& plan) = nullptr;
  // These two are called before and after each tensor's update.
  void (*prepare)(ScalarWork& work) = nullptr;
  void (*finish)(const ScalarWork& work) = nullptr;
  void (*resume)(std::vector<HostSubject::Tensor>& loaded) = nullptr;
  bool reloads_masters = true;
};

// The exact norm of the gradients in `work`, with the loss scale divided out.
float norm_of(std::span<const ScalarWork> work, double loss_scale);

std::unique_ptr<Subject> make_scalar_subject(const SubjectRequest& request,
                                             const ScalarChanges& changes);

}  // namespace optbench::subject
