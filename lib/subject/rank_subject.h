// One rank of the library's distributed optimizer, and the trainer around it.
#pragma once

#include "lib/core/host/thread_pool.h"
#include "lib/optim/distributed/optimizer.h"
#include "lib/step/step.h"
#include "lib/subject/run_settings.h"
#include "lib/subject/subject.h"
#include "lib/subject/topology.h"
#include "lib/workload/gradient_source.h"
#include "lib/workload/weights.h"

namespace optbench::subject {

// Tensors are numbered as in the whole model. Functions that change state are collective.
class RankSubject final : public StateReader {
 public:
  // A null `world` makes a rank that takes no part. Arguments held by reference must outlive this.
  RankSubject(std::shared_ptr<backend::Backend> backend, const comm::Group& world,
              const std::vector<TensorRecord>& tensors, const LibrarySetup& setup,
              const Topology& topology, const workload::Weights& weights);

  const Topology& topology() const { return topology_; }
  bool takes_part() const { return optimizer_.has_value(); }
  optim::DistributedOptimizer& optimizer() { return optimizer_.value(); }

  // Null if this rank holds none of the tensor.
  const TensorShard* shard(size_t tensor) const {
    return held_[tensor] ? &held_[tensor]->shard : nullptr;
  }
  // The part of the tensor's shard whose optimizer state this rank holds.
  Piece piece(size_t tensor) const;

  void start(Reload reload);
  // Generates this rank's share of the gradients from `source`, which must be prepared, and steps.
  StepReport step(const StepHeader& header, const RunSettings& recipe,
                  const workload::GradientSource& source, ThreadPool& pool);

  // For bench: a step sums gradients in place, so this keeps a copy for restore_gradients.
  void keep_gradients(const StepHeader& header, const RunSettings& recipe,
                      const workload::GradientSource& source, ThreadPool& pool);
  void restore_gradients();
  StepTimes repeat_step();

  // `begin` counts from the start of the piece, except in read_shard, where it is the shard's.
  void read_state(size_t tensor, Slot slot, int64_t begin, std::span<float> values) const override;
  void read_gradient(size_t tensor, int64_t begin, std::span<float> values) const;
  void read_shard(size_t tensor, int64_t begin, std::span<float> values) const;

 private:
  struct Held {
    TensorShard shard;
    // The tensor's index among the optimizer's parameters; empty if it is frozen.
    std::optional<size_t> position = std::nullopt;
  };
  struct Stretch {
    size_t position;
    int64_t begin;
    size_t length;
  };

  void prepare_forward();
  size_t gradient_bytes(size_t position) const;
  size_t tensor_at(size_t position) const { return optimizer_->parameter(position).id.value(); }
  void contribute(const StepHeader& header, const RunSettings& recipe,
                  const workload::GradientSource& source, ThreadPool& pool);

  std::shared_ptr<backend::Backend> backend_;
  const std::vector<TensorRecord>& tensors_;
  const Topology& topology_;
  const workload::Weights& weights_;
  int rank_ = 0;
  std::vector<std::optional<Held>> held_;
  std::vector<Stretch> stretches_;  // all the shards, cut into tasks for threads
  std::optional<optim::DistributedOptimizer> optimizer_;
  std::vector<Memory> kept_gradients_;
  int64_t tokens_ = 0;
};

}  // namespace optbench::subject
