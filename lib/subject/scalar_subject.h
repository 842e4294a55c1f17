// A plain optimizer on the reference's arithmetic, which the checks treat as someone else's. It is
// the honest control for faults, and what most of them are planted in.
#pragma once

#include "lib/subject/host_subject.h"

namespace optbench::subject {

// One tensor's share of a step.
struct ScalarWork {
  HostSubject::Tensor* tensor;
  reference::Update update;
  size_t length;                 // it updates the first so many elements
  reference::Position position;  // keys its stochastic rounding

  const TensorRecord& record() const { return *tensor->record; }
  std::vector<float>& state(Slot slot) const { return tensor->state[slot]; }
};

// What a step is about to do.
struct ScalarPlan {
  const StepSettings& settings;
  std::vector<ScalarWork> work;  // for each tensor that has a gradient
  StepReport report;
  bool applies = true;
  bool is_resumed = false;
};

// Each of these may be null.
struct ScalarChanges {
  void (*declare)(TensorRecord& tensor) = nullptr;
  void (*start)(std::vector<HostSubject::Tensor>& tensors) = nullptr;
  void (*plan)(ScalarPlan& plan) = nullptr;
  // After a tensor's update; `before` is what it began with.
  void (*finish)(const ScalarWork& work, const HostSubject::Tensor& before) = nullptr;
  void (*resume)(std::vector<HostSubject::Tensor>& loaded) = nullptr;
  bool reloads_masters = true;
};

// The exact norm of those gradients, with the loss scale divided out.
float norm_of(std::span<const ScalarWork> work, double loss_scale);

std::unique_ptr<Subject> make_scalar_subject(const SubjectRequest& request,
                                             const ScalarChanges& changes);

}  // namespace optbench::subject
