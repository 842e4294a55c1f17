#include "lib/subject/scalar_subject.h"

#include <cmath>

#include "lib/core/host/host.h"
#include "lib/reference/norm.h"
#include "lib/reference/rounding.h"

namespace optbench::subject {
namespace {

class ScalarSubject final : public HostSubject {
 public:
  ScalarSubject(const SubjectRequest& request, const ScalarChanges& changes)
      : HostSubject(request), seed_(request.seed), changes_(changes) {}

  SubjectDescription describe() const override {
    return {"scalar", "cpu", processor_name(), "scalar"};
  }

  void start() override {
    set_masters();
    if (changes_.start != nullptr) changes_.start(tensors_);
  }

  void reload(const WeightsOf& /*weights*/) override {
    if (changes_.reloads_masters) set_masters();
  }

  std::unique_ptr<Subject> resumed_copy() const override {
    auto copy = std::make_unique<ScalarSubject>(*this);
    copy->is_resumed_ = true;
    if (changes_.resume != nullptr) changes_.resume(copy->tensors_);
    return copy;
  }

 private:
  void set_masters() {
    for (Tensor& tensor : tensors_) {
      const std::vector<float>& weights = tensor.state[Slot::param];
      reference::StoredState fresh;
      fresh.start(tensor.record->storage, weights, reference::largest_finite_magnitude(weights));
      tensor.state[Slot::master].assign(fresh[Slot::master].begin(), fresh[Slot::master].end());
    }
  }

  StepReport update(const StepSettings& settings) override {
    ScalarPlan plan{settings, {}, {}, true, is_resumed_};
    for (size_t index = 0; index < tensors_.size(); ++index) {
      Tensor& tensor = tensors_[index];
      if (!tensor.has_grad) continue;
      plan.work.push_back(
          {&tensor,
           tensor.record->with_shape({settings.groups[tensor.record->group], tensor.updates + 1}),
           tensor.grad.size(),
           {seed_, index, tensor.updates + 1}});
    }
    const float norm = norm_of(plan.work, settings.loss_scale);
    plan.report = {!std::isfinite(norm), norm};
    plan.applies = !plan.report.skipped;
    for (ScalarWork& work : plan.work)
      work.update.gradient_scale =
          reference::gradient_scale(norm, settings.max_norm, settings.loss_scale);
    if (changes_.plan != nullptr) changes_.plan(plan);
    for (ScalarWork& work : plan.work) {
      if (changes_.prepare != nullptr) changes_.prepare(work);
      if (plan.applies) apply(work);
    }
    return plan.report;
  }

  void apply(const ScalarWork& work) const {
    // A rule that reaches beyond the element reads all of a tensor, even if a fault stores less.
    const size_t length = work.record().storage.rule().reach == Reach::element
                              ? work.length
                              : work.tensor->grad.size();
    StateView view;
    for (const Slot slot : kSlots) {
      if (!work.state(slot).empty()) view[slot] = std::span(work.state(slot)).first(length);
    }
    reference::StoredState next;
    next.assign(work.record().storage, view);
    next.advance(work.update, std::span(work.tensor->grad).first(length));
    PerSlot<float> amax;
    for (const Slot slot : kSlots) amax[slot] = reference::largest_finite_magnitude(next[slot]);
    next.store(work.position, amax);
    for (const Slot slot : kSlots)
      std::copy_n(next[slot].begin(), std::min(work.length, next[slot].size()),
                  work.state(slot).begin());
    ++work.tensor->updates;
    if (changes_.finish != nullptr) changes_.finish(work);
  }

  uint64_t seed_;
  ScalarChanges changes_;
  bool is_resumed_ = false;
};

}  // namespace

float norm_of(std::span<const ScalarWork> work, double loss_scale) {
  reference::SumOfSquares sum;
  for (const ScalarWork& part : work) sum.add(part.tensor->grad);
  return reference::gradient_norm(sum, loss_scale);
}

std::unique_ptr<Subject> make_scalar_subject(const SubjectRequest& request,
                                             const ScalarChanges& changes) {
  if (request.backend == "cuda") throw Unsupported("it runs on the CPU");
  for (TensorRecord& tensor : request.tensors) {
    if (changes.declare != nullptr && !tensor.frozen) changes.declare(tensor);
  }
  return std::make_unique<ScalarSubject>(request, changes);
}

}  // namespace optbench::subject
