// Parameters and gradients on a back end, as a trainer would hold them, with guards around each.
#pragma once

#include <algorithm>
#include <memory>
#include <string>
#include <vector>

#include "lib/optim/optimizer.h"

namespace optbench::test {

inline constexpr std::array kAdamSlots{Slot::param, Slot::master, Slot::exp_avg, Slot::exp_avg_sq};

class DeviceModel {
 public:
  explicit DeviceModel(std::shared_ptr<backend::Backend> backend) : backend_(std::move(backend)) {}

  // The dtypes must hold the values exactly. `offset` misaligns both views, in elements.
  void add(const std::vector<float>& weights, const std::vector<float>& grad,
           DType dtype = DType::fp32, DType grad_dtype = DType::fp32, int offset = 0) {
    parameters_.push_back({"p" + std::to_string(parameters_.size()),
                           {std::ssize(weights)},
                           dtype,
                           place(weights, dtype, offset),
                           grad_dtype,
                           place(grad, grad_dtype, offset)});
  }

  void set_gradient(size_t parameter, const std::vector<float>& grad) {
    const View& view = views_[2 * parameter + 1];
    std::vector<std::byte> codes(view.bytes);
    pack_exact(parameters_[parameter].grad_dtype, grad, codes.data());
    backend_->upload(codes.data(), codes.size(), view.memory.get() + view.start);
  }

  std::vector<optim::Parameter>& parameters() { return parameters_; }

  optim::Optimizer optimizer(const Hyperparameters& group = {},
                             const optim::Options& options = {}) const {
    return {backend_, parameters_, {{group}}, options};
  }

  bool guards_intact() const {
    return std::all_of(views_.begin(), views_.end(), [&](const View& view) {
      std::vector<std::byte> bytes(view.start + view.bytes + kGuardBytes);
      backend_->download(view.memory.get(), bytes.size(), bytes.data());
      std::fill_n(bytes.data() + view.start, view.bytes, kGuard);
      return std::count(bytes.begin(), bytes.end(), kGuard) == std::ssize(bytes);
    });
  }

 private:
  static constexpr size_t kGuardBytes = 64;
  static constexpr std::byte kGuard{0xFF};  // a NaN in every dtype, should a kernel read it

  struct View {
    Memory memory;
    size_t start;
    size_t bytes;
  };

  std::byte* place(const std::vector<float>& values, DType dtype, int offset) {
    View view{nullptr, kGuardBytes + byte_size(dtype, offset),
              byte_size(dtype, std::ssize(values))};
    std::vector<std::byte> bytes(view.start + view.bytes + kGuardBytes, kGuard);
    pack_exact(dtype, values, bytes.data() + view.start);
    view.memory = backend_->allocate(bytes.size());
    backend_->upload(bytes.data(), bytes.size(), view.memory.get());
    return views_.emplace_back(view).memory.get() + view.start;
  }

  std::shared_ptr<backend::Backend> backend_;
  std::vector<View> views_;
  std::vector<optim::Parameter> parameters_;
};

inline std::vector<float> state_of(const optim::Optimizer& optimizer, size_t parameter, Slot slot) {
  std::vector<float> values(
      static_cast<size_t>(element_count(optimizer.parameter(parameter).shape)));
  optimizer.read_state(parameter, slot, 0, values);
  return values;
}

}  // namespace optbench::test
