#include "lib/backend/cpu_plan.h"

#include <algorithm>
#include <array>
#include <atomic>

#include "kernels/exact_sum.h"
#include "kernels/scales.h"
#include "kernels/variants.h"
#include "lib/backend/chunks.h"
#include "lib/backend/cpu_casts.h"
#include "lib/core/shape.h"

namespace optbench::backend {
namespace {

using kernels::Chunk;
using kernels::kStateCount;
using kernels::Scaling;
using kernels::TensorWork;

constexpr int64_t kChunkLength = 32768;
// A step on more elements moves over 64 MiB, so the parameters would not stay in a cache anyway.
constexpr int64_t kElementsBeyondCache = int64_t{1} << 22;
static_assert(kChunkLength % kernels::kLargestBlock == 0);

// How many elements a thread takes at a time. Each jump in memory restarts the prefetcher, so tasks
// are long; but they shrink toward the end, so that the threads finish together.
int64_t task_length(int64_t elements_left, int threads) {
  return std::clamp<int64_t>(elements_left / (int64_t{4} * threads), 1 << 15, 1 << 20);
}

void raise_to(uint32_t& shared, uint32_t value) {
  const std::atomic_ref<uint32_t> target(shared);
  uint32_t seen = target.load();
  while (seen < value && !target.compare_exchange_weak(seen, value)) {
  }
}

class CpuPlan final : public StepPlan {
 public:
  CpuPlan(Backend& owner, const kernels::cpu::KernelSet& kernels, ThreadPool& pool,
          std::vector<TensorWork> tensors, std::vector<kernels::CastWork> casts)
      : owner_(owner),
        kernels_(kernels),
        pool_(pool),
        tensors_(std::move(tensors)),
        casts_(kernels, pool, std::move(casts)),
        lone_inputs_(tensors_.size()),
        maxima_(tensors_.size()),
        exact_sums_(static_cast<size_t>(pool.threads())) {
    append_chunks(
        tensors_, kChunkLength, [](const TensorWork&) { return true; }, chunks_);
    first_chunks_ = first_chunks(chunks_, tensors_.size());
    chunk_sums_.resize(chunks_.size());
    int64_t elements = 0;
    for (const TensorWork& tensor : tensors_) elements += tensor.length;
    streams_params_ = elements > kElementsBeyondCache;
    int64_t room = 0;
    for (size_t chunk = 0; chunk < chunks_.size(); ++chunk) {
      if (room <= 0) {
        task_starts_.push_back(chunk);
        room = task_length(elements, pool.threads());
      }
      room -= length_of(chunks_[chunk]);
      elements -= length_of(chunks_[chunk]);
    }
    task_starts_.push_back(chunks_.size());
    variants_.resize(tensors_.size());
    for (size_t tensor = 0; tensor < tensors_.size(); ++tensor) {
      if (tensors_[tensor].is_staged) continue;
      if (tensors_[tensor].formats.scaling == Scaling::tensor) tensor_scaled_.push_back(tensor);
      variants_[tensor] = static_cast<uint8_t>(kernels::variant_of(tensors_[tensor].formats));
    }
  }

  void launch(std::span<const kernels::TensorInput> inputs,
              std::span<const kernels::Coefficients> rules,
              const kernels::NormRequest& norm) override {
    inputs_ = inputs;
    rules_ = rules;
    outcome_ = norm.measure ? measure_norm(norm) : kernels::decide_step(norm.sum_of_squares, norm);
    if (outcome_.skipped) return;
    update(tensor_scaled_, [&](const auto& visit) {
      for_each_chunk([&](const Chunk& chunk, size_t /*index*/, size_t /*thread*/) {
        if (!tensors_[chunk.tensor].is_staged) visit(chunk);
      });
    });
    if (casts_.empty()) return;
    const ProfilerRange range(owner_, "optbench cast");
    casts_.run(inputs);
  }

  void update_one(size_t tensor, const void* grad, const kernels::Coefficients& rule,
                  float grad_scale) override {
    lone_inputs_[tensor] = {grad};
    inputs_ = lone_inputs_;
    rules_ = {&rule, 1};
    outcome_ = {.grad_scale = grad_scale};
    const TensorWork& work = tensors_[tensor];
    const auto count = static_cast<size_t>(ceil_div(work.length, kChunkLength));
    update({&tensor, work.formats.scaling == Scaling::tensor ? 1U : 0U}, [&](const auto& visit) {
      pool_.for_each(count, [&](size_t index, size_t /*thread*/) {
        visit(chunks_[first_chunks_[tensor] + index]);
      });
    });
  }

  kernels::StepOutcome wait() override { return outcome_; }

  kernels::PartialNorm sum_squares(std::span<const kernels::TensorInput> inputs) override {
    inputs_ = inputs;
    std::fill(chunk_sums_.begin(), chunk_sums_.end(), kernels::cpu::GradientSums{});
    for_each_chunk([&](const Chunk& chunk, size_t index, size_t /*thread*/) {
      chunk_sums_[index] = kernels_.sum_squares(tensors_[chunk.tensor].formats.grad,
                                                gradients_of(chunk), length_of(chunk));
    });
    kernels::PartialNorm total{.depth = kChunkLength + std::ssize(chunks_)};
    for (const kernels::cpu::GradientSums& sums : chunk_sums_) {
      total.sum_of_squares += sums.squares;
      total.zeros += sums.zeros;
    }
    return total;
  }

  kernels::ExactSum sum_squares_exactly(std::span<const kernels::TensorInput> inputs) override {
    inputs_ = inputs;
    std::fill(exact_sums_.begin(), exact_sums_.end(), kernels::ExactSum{});
    for_each_chunk([&](const Chunk& chunk, size_t /*index*/, size_t thread) {
      const kernels::Codec codec = tensors_[chunk.tensor].formats.grad;
      kernels::ExactSum sum = exact_sums_[thread];
      std::array<float, 1024> values{};
      for (int64_t at = 0; at < length_of(chunk); at += std::ssize(values)) {
        const int64_t count = std::min<int64_t>(std::ssize(values), length_of(chunk) - at);
        kernels_.widen(codec, gradients_of(chunk) + at * code_bytes(codec), count, 1,
                       values.data());
        for (const float value : std::span(values).first(static_cast<size_t>(count))) {
          const kernels::SquareDigits square = kernels::square_digits(value);
          for (int i = 0; i < 3; ++i) sum.digit[square.first + i] += square.digit[i];
        }
      }
      kernels::propagate_carries(sum);
      exact_sums_[thread] = sum;
    });
    kernels::ExactSum total{};
    for (const kernels::ExactSum& sum : exact_sums_) {
      for (int i = 0; i < kernels::kExactDigits; ++i) total.digit[i] += sum.digit[i];
    }
    kernels::propagate_carries(total);
    return total;
  }

 private:
  int64_t length_of(const Chunk& chunk) const {
    return std::min(kChunkLength, tensors_[chunk.tensor].length - chunk.index * kChunkLength);
  }

  kernels::cpu::UpdateRange range_of(const Chunk& chunk) const {
    const TensorWork& tensor = tensors_[chunk.tensor];
    const int64_t begin = chunk.index * kChunkLength;
    const kernels::TensorInput& input = inputs_[chunk.tensor];
    return {&tensor,
            variants_[chunk.tensor],
            input.grad,
            &rules_[input.rule],
            outcome_.grad_scale,
            begin,
            begin + length_of(chunk),
            streams_params_ && tensor.length >= kChunkLength};
  }

  const std::byte* gradients_of(const Chunk& chunk) const {
    const TensorWork& tensor = tensors_[chunk.tensor];
    return static_cast<const std::byte*>(inputs_[chunk.tensor].grad) +
           chunk.index * kChunkLength * code_bytes(tensor.formats.grad);
  }

  // Calls visit(chunk, index, thread) for the chunks of the tensors that have a gradient.
  template <class Visit>
  void for_each_chunk(const Visit& visit) {
    pool_.for_each(task_starts_.size() - 1, [&](size_t task, size_t thread) {
      for (size_t index = task_starts_[task]; index < task_starts_[task + 1]; ++index) {
        if (inputs_[chunks_[index].tensor].grad != nullptr) visit(chunks_[index], index, thread);
      }
    });
  }

  // walk(visit) calls visit(chunk) for the chunks to update. `scaled` lists those of their tensors
  // that are under Scaling::tensor.
  template <class Walk>
  void update(std::span<const size_t> scaled, const Walk& walk) {
    const ProfilerRange range(owner_, "optbench update");
    if (!scaled.empty()) renew_tensor_scales(scaled, walk);
    walk([&](const Chunk& chunk) { kernels_.update(range_of(chunk), maxima_[chunk.tensor]); });
  }

  kernels::StepOutcome measure_norm(const kernels::NormRequest& norm) {
    const ProfilerRange range(owner_, "optbench norm");
    kernels::PartialNorm sum = sum_squares(inputs_);
    const bool exact = kernels::needs_exact_sum(sum.sum_of_squares, sum.depth, norm.loss_scale);
    if (exact) {
      kernels::ExactSum digits = sum_squares_exactly(inputs_);
      sum.sum_of_squares = kernels::round_to_double(digits);
    }
    kernels::StepOutcome outcome = kernels::decide_step(sum.sum_of_squares, norm);
    outcome.summed_exactly = exact;
    outcome.zeros = sum.zeros;
    return outcome;
  }

  // Calls visit(codec, scale, maxima, state) for each state that has one scale for its tensor.
  template <class Visit>
  void for_each_tensor_scale(std::span<const size_t> scaled, const Visit& visit) {
    for (const size_t tensor : scaled) {
      if (inputs_[tensor].grad == nullptr) continue;
      for (int state = 0; state < kStateCount; ++state) {
        const kernels::Codec codec = state_codec(tensors_[tensor].formats, state);
        if (is_scaled(codec))
          visit(codec, *tensors_[tensor].state[state].scales, maxima_[tensor], state);
      }
    }
  }

  template <class Walk>
  void renew_tensor_scales(std::span<const size_t> scaled, const Walk& walk) {
    for_each_tensor_scale(
        scaled, [](kernels::Codec, float scale, kernels::TensorMaxima& maxima, int state) {
          maxima.old_scale[state] = scale;
          maxima.amax_bits[state] = 0;
        });
    walk([&](const Chunk& chunk) {
      if (tensors_[chunk.tensor].formats.scaling != Scaling::tensor) return;
      kernels::TensorMaxima& whole = maxima_[chunk.tensor];
      kernels::TensorMaxima part{};
      std::copy_n(whole.old_scale, kStateCount, part.old_scale);
      kernels_.measure(range_of(chunk), part);
      for (int state = 0; state < kStateCount; ++state) {
        raise_to(whole.amax_bits[state], part.amax_bits[state]);
      }
    });
    for_each_tensor_scale(scaled, [](kernels::Codec codec, float& scale,
                                     const kernels::TensorMaxima& maxima, int state) {
      scale = kernels::scale_for(codec, maxima.amax_bits[state]).decode;
    });
  }

  Backend& owner_;
  const kernels::cpu::KernelSet& kernels_;
  ThreadPool& pool_;
  std::vector<TensorWork> tensors_;
  CpuCasts casts_;
  std::span<const kernels::TensorInput> inputs_;  // this and rules_ are valid only during a call
  std::span<const kernels::Coefficients> rules_;
  std::vector<kernels::TensorInput> lone_inputs_;  // what inputs_ views during update_one
  std::vector<Chunk> chunks_;
  std::vector<uint32_t> first_chunks_;
  std::vector<size_t> task_starts_;  // indices into chunks_, ending with its size
  std::vector<size_t> tensor_scaled_;
  std::vector<uint8_t> variants_;
  bool streams_params_ = false;
  std::vector<kernels::TensorMaxima> maxima_;
  std::vector<kernels::cpu::GradientSums> chunk_sums_;
  std::vector<kernels::ExactSum> exact_sums_;  // one per thread
  kernels::StepOutcome outcome_;
};

}  // namespace

std::unique_ptr<StepPlan> make_cpu_plan(Backend& owner, const kernels::cpu::KernelSet& kernels,
                                        ThreadPool& pool, std::vector<TensorWork> tensors,
                                        std::vector<kernels::CastWork> casts) {
  return std::make_unique<CpuPlan>(owner, kernels, pool, std::move(tensors), std::move(casts));
}

}  // namespace optbench::backend
