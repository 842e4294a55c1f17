#include "lib/subject/host_subject.h"

#include <chrono>

namespace optbench::subject {

HostSubject::HostSubject(const SubjectRequest& request)
    : keeps_gradients_(request.recipe.keeps_gradients) {
  if (request.memory_format != "contiguous" || request.restart_memory_format != "none" ||
      request.view_offset != 0)
    throw Unsupported("it takes only contiguous, aligned tensors");
  for (const TensorRecord& record : request.tensors) {
    const auto length = static_cast<size_t>(element_count(record.shape));
    Tensor& tensor = tensors_.emplace_back();
    tensor.record = &record;
    tensor.grad.resize(length);
    for (const Slot slot : kSlots) tensor.state[slot].resize(record.storage.has(slot) ? length : 0);
  }
}

void HostSubject::read_state(size_t tensor, Slot slot, int64_t begin,
                             std::span<float> values) const {
  std::copy_n(tensors_[tensor].state[slot].begin() + begin, values.size(), values.begin());
}

void HostSubject::write_weights(size_t tensor, int64_t begin, std::span<const float> values) {
  std::copy(values.begin(), values.end(), tensors_[tensor].state[Slot::param].begin() + begin);
}

void HostSubject::write_gradient(size_t tensor, int64_t begin, std::span<const float> values) {
  std::copy(values.begin(), values.end(), tensors_[tensor].grad.begin() + begin);
  if (begin == 0) tensors_[tensor].has_grad = true;
}

StepReport HostSubject::step(const Closure& closure) {
  for (Tensor& tensor : tensors_) {
    // write_gradient is never called for an empty tensor, so that always counts as having one.
    tensor.has_grad = (keeps_gradients_ || tensor.grad.empty()) && !tensor.record->frozen;
    if (tensor.has_grad) std::fill(tensor.grad.begin(), tensor.grad.end(), 0.0F);
  }
  const std::optional<double> loss = closure();
  StepReport report = update(settings_);
  report.loss = loss;
  return report;
}

std::optional<StepTimes> HostSubject::repeat_step() {
  const auto start = std::chrono::steady_clock::now();
  const bool skipped = update(settings_).skipped;
  return StepTimes{
      std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count(), {}, skipped};
}

void HostSubject::start() {
  for (Tensor& tensor : tensors_) {
    if (tensor.record->storage.has(Slot::master))
      tensor.state[Slot::master] = tensor.state[Slot::param];
  }
}

void HostSubject::reload(const WeightsOf& /*weights*/) { HostSubject::start(); }

}  // namespace optbench::subject
