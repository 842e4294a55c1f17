#pragma once

#include "lib/backend/backend.h"

namespace optbench::subject {

// Passes every call on to another back end: a base for wrappers that override a few calls.
class ForwardingBackend : public backend::Backend {
 public:
  explicit ForwardingBackend(std::shared_ptr<Backend> inner) : inner_(std::move(inner)) {}

  backend::Description describe() const override { return inner_->describe(); }
  std::optional<uint64_t> free_device_bytes() const override { return inner_->free_device_bytes(); }
  Memory allocate(size_t bytes) override { return inner_->allocate(bytes); }
  void upload(const void* host, size_t bytes, void* device) override {
    inner_->upload(host, bytes, device);
  }
  void download(const void* device, size_t bytes, void* host) override {
    inner_->download(device, bytes, host);
  }
  void clear(void* device, size_t bytes) override { working().clear(device, bytes); }
  void copy(const void* from, size_t bytes, void* to) override { working().copy(from, bytes, to); }
  void copy_rows(const backend::RowCopy& rows) override { working().copy_rows(rows); }
  void accumulate(const kernels::Accumulation& work) override { working().accumulate(work); }
  void cast_shard(const kernels::ShardCast& work, kernels::ShardPass pass) override {
    working().cast_shard(work, pass);
  }
  void cast(const kernels::CastWork& work) override { working().cast(work); }
  void prepare_products(kernels::Gemm gemm, int64_t elements) override {
    inner_->prepare_products(gemm, elements);
  }
  void multiply(const kernels::MatrixProduct& work) override { working().multiply(work); }
  void cast_matrix(const kernels::MatrixCast& work, kernels::MatrixPass pass) override {
    working().cast_matrix(work, pass);
  }
  void sum_lines(const kernels::LineSums& work) override { working().sum_lines(work); }
  void refuse_graph_capture() const override { inner_->refuse_graph_capture(); }
  void begin_range(const char* name) override { inner_->begin_range(name); }
  void end_range() override { inner_->end_range(); }
  void start_timing() override { inner_->start_timing(); }
  std::vector<backend::TimedRange> stop_timing() override { return inner_->stop_timing(); }
  std::unique_ptr<backend::StepPlan> plan(std::vector<kernels::TensorWork> tensors,
                                          std::vector<kernels::CastWork> casts) override {
    return inner_->plan(std::move(tensors), std::move(casts));
  }

 protected:
  // Called before each call, other than a plan's, that works on the device's own memory.
  virtual void before_work() {}

 private:
  Backend& working() {
    before_work();
    return *inner_;
  }

  std::shared_ptr<Backend> inner_;
};

}  // namespace optbench::subject
