#include "lib/subject/library_subject.h"

#include <algorithm>
#include <atomic>
#include <mutex>
#include <utility>

#include "lib/backend/allocation.h"
#include "lib/core/temporary_folder.h"
#include "lib/optim/grouping.h"
#include "lib/optim/optimizer.h"
#include "lib/optim/state_layout.h"
#include "lib/subject/device_values.h"
#include "lib/subject/mirrored_backend.h"

namespace optbench::subject {
namespace {

struct Footprint {
  DType dtype;
  int64_t length;

  size_t bytes(int view_offset) const {
    return length == 0 ? 0 : (byte_size(dtype, length + view_offset) + 63) / 64 * 64;
  }
};

Footprint param_footprint(const Storage& storage, const Shape& shape) {
  return {storage.format(Slot::param).dtype, element_count(shape)};
}
Footprint grad_footprint(const Storage& storage, const Shape& shape) {
  return {storage.grad, element_count(shape)};
}
Footprint scale_footprint(const Storage& storage, const Shape& shape) {
  return {DType::fp32, storage.has_fp8_param() ? element_count(storage.fp8.scale_shape(shape)) : 0};
}

// One buffer with a view for each tensor.
class FlatBuffer {
 public:
  FlatBuffer(backend::Backend& backend, const RunLayout& layout, int view_offset,
             Footprint (*footprint_of)(const Storage&, const Shape&), bool needs_zeros)
      : backend_(backend) {
    std::vector<backend::ArrayRequest> requests;
    for (const TensorRecord& tensor : layout.tensors) {
      const Footprint footprint = footprint_of(tensor.storage, tensor.shape);
      const int offset = footprint.length == 0 ? 0 : view_offset;
      views_.push_back({footprint.dtype, byte_size(footprint.dtype, offset)});
      requests.push_back({byte_size(footprint.dtype, offset + footprint.length),
                          footprint.bytes(view_offset), needs_zeros});
    }
    arrays_ = backend::allocate_arrays(backend, requests);
  }

  DType dtype(size_t tensor) const { return views_[tensor].dtype; }
  std::byte* data(size_t tensor) const { return arrays_.starts[tensor] + views_[tensor].offset; }

  void write(size_t tensor, int64_t begin, std::span<const float> values) const {
    upload_values(backend_, dtype(tensor), data(tensor), begin, values);
  }

  void read(size_t tensor, int64_t begin, std::span<float> values) const {
    download_values(backend_, dtype(tensor), data(tensor), begin, values);
  }

 private:
  struct View {
    DType dtype;
    size_t offset;
  };

  backend::Backend& backend_;
  std::vector<View> views_;
  backend::AllocatedArrays arrays_;
};

class LibrarySubject final : public Subject {
 public:
  LibrarySubject(std::shared_ptr<backend::Backend> backend, const RunLayout& layout,
                 LibrarySetup setup)
      : backend_(std::move(backend)),
        layout_(layout),
        setup_(std::move(setup)),
        // A new optimizer reads FP8 parameters, and a resumed copy's, before they are written.
        params_(*backend_, layout, setup_.view_offset, &param_footprint, /*needs_zeros=*/true),
        grads_(*backend_, layout, setup_.view_offset, &grad_footprint, /*needs_zeros=*/false),
        scales_(*backend_, layout, 0, &scale_footprint, /*needs_zeros=*/true),
        fp8_weights_(layout.tensors.size()),
        has_gradient_(layout.tensors.size()),
        positions_(layout.tensors.size()) {}

  SubjectDescription describe() const override {
    const backend::Description where = backend_->describe();
    return {"optbench", where.backend, where.device, where.isa};
  }

  void write_weights(size_t tensor, int64_t begin, std::span<const float> values) override {
    if (params_.dtype(tensor) != DType::fp8) return params_.write(tensor, begin, values);
    const std::lock_guard lock(mutex_);
    fp8_weights_[tensor].resize(static_cast<size_t>(layout_.tensors[tensor].length));
    std::copy(values.begin(), values.end(), fp8_weights_[tensor].begin() + begin);
  }

  void start() override {
    std::vector<optim::Optimizer> members;
    std::vector<const optim::Optimizer*> pointers;
    members.reserve(setup_.members.size());
    for (size_t member = 0; member < setup_.members.size(); ++member) {
      optim::Grouping grouping =
          optim::group_parameters(parameters_of(member), setup_.members[member], setup_.rules);
      pointers.push_back(&members.emplace_back(backend_, grouping.parameters,
                                               std::move(grouping.groups), setup_.options));
    }
    optimizer_ = std::make_unique<optim::Optimizer>(
        members.size() == 1 ? std::move(members[0])
                            : optim::Optimizer::chain(pointers, setup_.options.step));
    for (size_t position = 0; position < optimizer_->parameter_count(); ++position) {
      const size_t tensor = optimizer_->parameter(position).id.value();
      positions_[tensor] = position;
      if (!fp8_weights_[tensor].empty())
        optimizer_->write_state(position, Slot::master, std::exchange(fp8_weights_[tensor], {}));
    }
  }

  void write_gradient(size_t tensor, int64_t begin, std::span<const float> values) override {
    grads_.write(tensor, begin, values);
    has_gradient_[tensor] = true;
  }

  StepReport step(const Closure& closure) override {
    double asked_scale = 0;
    std::optional<double> loss;
    const optim::StepResult result = optimizer_->step([&](double loss_scale) {
      asked_scale = loss_scale;
      optimizer_->zero_grad(setup_.set_to_none);
      loss = closure();
      for (size_t tensor = 0; tensor < has_gradient_.size(); ++tensor) {
        if (has_gradient_[tensor].exchange(false))
          optimizer_->set_gradient(positions_[tensor], grads_.data(tensor));
      }
      return loss.value_or(0);
    });
    return {!result.success, result.grad_norm, result.num_zeros, loss ? result.loss : std::nullopt,
            asked_scale};
  }

  std::optional<StepTimes> repeat_step() override {
    // On a GPU the outcome is read after the timed span, as a trainer would read it. On a CPU,
    // settling the outcome is part of the step.
    StepTimes times = time_on(*backend_, [&] {
      optimizer_->queue_step();
      if (is_on_host_) optimizer_->last_step();
    });
    times.skipped = !optimizer_->last_step().success;
    return times;
  }

  void reload(const WeightsOf& weights) override {
    if (!weights) return optimizer_->reload_model_params();
    optim::ModelStateDict model;
    for (size_t tensor = 0; tensor < layout_.tensors.size(); ++tensor)
      model[layout_.tensors[tensor].name] = {setup_.roles[tensor].shape, weights(tensor)};
    optimizer_->reload_model_params(model);
  }

  std::unique_ptr<Subject> resumed_copy() const override {
    auto copy = std::make_unique<LibrarySubject>(backend_, layout_, setup_);
    // Stands in for the model's checkpoint: copies the weights that the optimizer's does not hold.
    std::vector<float> values;
    for (const SliceRange& range : layout_.slices) {
      if (layout_.tensors[range.tensor].storage.has(Slot::master)) continue;
      values.resize(range.length);
      params_.read(range.tensor, range.begin, values);
      copy->params_.write(range.tensor, range.begin, values);
    }
    copy->start();
    if (setup_.resumes_from_file) {
      const TemporaryFolder folder;
      optimizer_->save_parameter_state(folder.path() / "optimizer.safetensors");
      copy->optimizer_->load_parameter_state(folder.path() / "optimizer.safetensors");
    } else {
      copy->optimizer_->load_state_dict(optimizer_->state_dict());
    }
    return copy;
  }

  void read_state(size_t tensor, Slot slot, int64_t begin, std::span<float> values) const override {
    if (layout_.tensors[tensor].frozen) return params_.read(tensor, begin, values);
    optimizer_->read_state(positions_[tensor], slot, begin, values);
  }

 private:
  // Lists all tensors, so that each keeps its position as its id. Other members' are marked frozen.
  std::vector<optim::Parameter> parameters_of(size_t member) const {
    std::vector<optim::Parameter> parameters;
    for (size_t index = 0; index < layout_.tensors.size(); ++index) {
      const TensorRole& role = setup_.roles[index];
      parameters.push_back({.name = layout_.tensors[index].name,
                            .shape = role.shape,
                            .dtype = params_.dtype(index),
                            .data = params_.data(index),
                            .grad_dtype = grads_.dtype(index),
                            .grad = grads_.data(index),
                            .fp8_scales = scales_.data(index),
                            .frozen = layout_.tensors[index].frozen || role.member != member,
                            .is_embedding_or_output = role.is_embedding_or_output});
      parameters.back().matrices = role.matrices;
      parameters.back().keeps_fp32_state = role.keeps_fp32_state;
    }
    return parameters;
  }

  std::shared_ptr<backend::Backend> backend_;
  bool is_on_host_ = !backend_->free_device_bytes();
  const RunLayout& layout_;
  LibrarySetup setup_;
  FlatBuffer params_;
  FlatBuffer grads_;
  FlatBuffer scales_;
  std::mutex mutex_;
  std::vector<std::vector<float>> fp8_weights_;  // until the optimizer exists to cast them
  std::vector<std::atomic<bool>> has_gradient_;
  std::vector<size_t> positions_;  // each tensor's index among the optimizer's parameters
  std::unique_ptr<optim::Optimizer> optimizer_;
};

}  // namespace

std::unique_ptr<Subject> make_library_subject(std::shared_ptr<backend::Backend> backend,
                                              const RunLayout& layout, LibrarySetup setup) {
  return std::make_unique<LibrarySubject>(with_host_mirrors(std::move(backend)), layout,
                                          std::move(setup));
}

void add_library_bytes(const Storage& storage, const Shape& shape, int view_offset,
                       optim::RankCost& cost) {
  cost.parameters += param_footprint(storage, shape).bytes(view_offset);
  cost.fp8_scales += scale_footprint(storage, shape).bytes(0);
  cost.gradients += grad_footprint(storage, shape).bytes(view_offset);
  cost.state += optim::state_bytes(storage, shape, element_count(shape));
}

size_t library_scratch_bytes(const std::vector<TensorRecord>& tensors, const LibrarySetup& setup) {
  std::vector<optim::TensorShare> shares;
  for (size_t index = 0; index < tensors.size(); ++index) {
    const TensorRole& role = setup.roles[index];
    const Hyperparameters& values = setup.members[role.member].values;
    if (tensors[index].frozen || !optim::is_staged(rule_of(values))) continue;
    optim::Parameter parameter{.name = tensors[index].name, .shape = role.shape};
    parameter.matrices = role.matrices;
    shares.push_back(optim::share_of(parameter, values));
  }
  return optim::staged_cost(shares, setup.options).scratch_bytes;
}

}  // namespace optbench::subject
