#include "lib/subject/library_subject.h"

#include <utility>

#include "lib/subject/mirrored_backend.h"

namespace optbench::subject {
namespace {

size_t view_bytes(DType dtype, int64_t length, int view_offset) {
  return (byte_size(dtype, length + view_offset) + 63) / 64 * 64;
}

// One buffer with a view for each tensor.
class FlatBuffer {
 public:
  template <class DTypeOf>
  FlatBuffer(backend::Backend& backend, const RunLayout& layout, int view_offset, DTypeOf dtype_of)
      : backend_(backend) {
    size_t bytes = 0;
    for (const TensorRecord& tensor : layout.tensors) {
      const DType dtype = dtype_of(tensor.storage);
      views_.push_back({dtype, bytes + byte_size(dtype, view_offset)});
      bytes += view_bytes(dtype, tensor.length, view_offset);
    }
    memory_ = backend.allocate(bytes);
  }

  DType dtype(size_t tensor) const { return views_[tensor].dtype; }
  std::byte* data(size_t tensor) const { return memory_.get() + views_[tensor].offset; }

  void write(size_t tensor, int64_t begin, std::span<const float> values) const {
    const size_t bytes = byte_size(dtype(tensor), std::ssize(values));
    const auto codes = std::make_unique_for_overwrite<std::byte[]>(bytes);
    pack_exact(dtype(tensor), values, codes.get());
    backend_.upload(codes.get(), bytes, data(tensor) + byte_size(dtype(tensor), begin));
  }

 private:
  struct View {
    DType dtype;
    size_t offset;
  };

  backend::Backend& backend_;
  std::vector<View> views_;
  Memory memory_;
};

class LibrarySubject final : public Subject {
 public:
  LibrarySubject(std::shared_ptr<backend::Backend> backend, const RunLayout& layout,
                 LibrarySetup setup)
      : backend_(std::move(backend)),
        layout_(layout),
        setup_(std::move(setup)),
        params_(*backend_, layout, setup_.view_offset,
                [](const Storage& storage) { return storage.format(Slot::param).dtype; }),
        grads_(*backend_, layout, setup_.view_offset,
               [](const Storage& storage) { return storage.grad; }) {}

  SubjectDescription describe() const override {
    const backend::Description where = backend_->describe();
    return {"optbench", where.backend, where.device, where.isa};
  }

  void write_weights(size_t tensor, int64_t begin, std::span<const float> values) override {
    params_.write(tensor, begin, values);
  }

  void start() override {
    std::vector<optim::Parameter> parameters;
    for (size_t index = 0; index < layout_.tensors.size(); ++index) {
      const TensorRecord& tensor = layout_.tensors[index];
      parameters.push_back({tensor.name, tensor.shape, params_.dtype(index), params_.data(index),
                            grads_.dtype(index), grads_.data(index), tensor.group});
    }
    optimizer_ = std::make_unique<optim::Optimizer>(backend_, std::move(parameters), setup_.groups,
                                                    setup_.options);
  }

  void write_gradient(size_t tensor, int64_t begin, std::span<const float> values) override {
    grads_.write(tensor, begin, values);
  }

  StepReport step() override {
    optimizer_->step();
    const optim::StepResult result = optimizer_->last_step();
    return {!result.applied, result.grad_norm};
  }

  void read_state(size_t tensor, Slot slot, int64_t begin, std::span<float> values) const override {
    optimizer_->read_state(tensor, slot, begin, values);
  }

 private:
  std::shared_ptr<backend::Backend> backend_;
  const RunLayout& layout_;
  LibrarySetup setup_;
  FlatBuffer params_;
  FlatBuffer grads_;
  std::unique_ptr<optim::Optimizer> optimizer_;
};

}  // namespace

std::unique_ptr<Subject> make_library_subject(std::shared_ptr<backend::Backend> backend,
                                              const RunLayout& layout, LibrarySetup setup) {
  return std::make_unique<LibrarySubject>(with_host_mirrors(std::move(backend)), layout,
                                          std::move(setup));
}

size_t library_subject_bytes(const Precision& precision, int64_t length, int view_offset) {
  return view_bytes(precision.param, length, view_offset) +
         view_bytes(precision.grad, length, view_offset) + optim::state_bytes(precision, length);
}

}  // namespace optbench::subject
