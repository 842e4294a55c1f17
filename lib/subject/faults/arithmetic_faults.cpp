// Faults in a kernel's indexing, its formula and its number formats.
#include <bit>
#include <cmath>
#include <limits>

#include "lib/reference/rounding.h"
#include "lib/subject/faults/fault.h"

namespace optbench::subject {
namespace {

double correction_at(double beta, const ScalarWork& work) {
  return 1 - reference::integer_power(beta, work.update.t);
}

// Tensors queue up in a table. It is launched from inside the loop over a tensor's chunks, when the
// table is full or the tensor is the last. For an empty tensor that loop never runs.
void launch_from_chunk_loop(ScalarPlan& plan) {
  constexpr size_t kTableLength = 36;
  std::vector<ScalarWork> launched;
  std::vector<ScalarWork> table;
  size_t queued = 0;
  for (size_t index = 0; index < plan.work.size(); ++index) {
    if (queued++ < kTableLength) table.push_back(plan.work[index]);
    const bool is_last = index + 1 == plan.work.size();
    if (plan.work[index].length > 0 && (queued == kTableLength || is_last)) {
      launched.insert(launched.end(), table.begin(), table.end());
      table.clear();
      queued = 0;
    }
  }
  plan.work = launched;
}

void read_columns_as_rows(ScalarWork& work) {
  const Shape& shape = work.record().shape;
  if (shape.size() != 2) return;
  const std::vector<float> logical = work.tensor->grad;
  const auto rows = static_cast<size_t>(shape[0]);
  for (size_t address = 0; address < logical.size(); ++address)
    work.tensor->grad[address] =
        logical[address % rows * static_cast<size_t>(shape[1]) + address / rows];
}

void count_first_dimension(ScalarWork& work) {
  const Shape& shape = work.record().shape;
  if (!shape.empty()) work.length = std::min(work.length, static_cast<size_t>(shape[0]));
}

void fold_correction_into_step_size(ScalarWork& work) {
  work.update.values.eps /= std::sqrt(correction_at(work.update.values.beta2, work));
}

// With update u and k = lr x decay, (p - u) (1 - k) = p - k p - (1 - k) u: only u is scaled.
void decay_after_update(ScalarWork& work) {
  Hyperparameters& values = work.update.values;
  const double kept = 1 - values.lr * values.weight_decay;
  values.lr *= kept;
  values.weight_decay /= kept;
}

void share_last_count(ScalarPlan& plan) {
  for (ScalarWork& work : plan.work) work.update.t = plan.work.back().update.t;
}

// The host still corrects with the exact betas, so the corrections are folded into lr and eps.
void cut_betas_to_bf16(ScalarWork& work) {
  Hyperparameters& values = work.update.values;
  const double root = std::sqrt(correction_at(values.beta2, work));
  const double factor = root / correction_at(values.beta1, work);
  values.bias_correction = false;
  values.lr *= factor;
  values.weight_decay /= factor;
  values.eps *= root;
  for (double* beta : {&values.beta1, &values.beta2})
    *beta = std::bit_cast<float>(std::bit_cast<uint32_t>(static_cast<float>(*beta)) & 0xFFFF0000);
}

void count_in_bf16(ScalarWork& work) {
  const auto count = static_cast<float>(work.tensor->updates + 1);
  work.update.t = static_cast<int64_t>(reference::nearest(DType::bf16, count));
  work.tensor->updates = work.update.t - 1;
}

void drop_master(TensorRecord& tensor) {
  if (tensor.storage.format(Slot::param).dtype == DType::bf16)
    tensor.storage.slots[Slot::master].reset();
}

void take_the_weights_dtype(TensorRecord& tensor) {
  drop_master(tensor);
  for (const Slot slot : kMoments) {
    if (tensor.storage.has(slot)) tensor.storage.slots[slot] = tensor.storage.format(Slot::param);
  }
}

void keep_second_moment_in_bf16(TensorRecord& tensor) {
  if (tensor.storage.has(Slot::exp_avg_sq))
    tensor.storage.slots[Slot::exp_avg_sq] = SlotFormat{.dtype = DType::bf16};
}

void decay_in_bf16(ScalarWork& work) {
  Hyperparameters& values = work.update.values;
  std::vector<float>& weights = work.state(work.record().storage.weight());
  for (float& weight : weights) weight *= static_cast<float>(1 - values.lr * values.weight_decay);
  reference::round_nearest(DType::bf16, weights);
  values.weight_decay = 0;
}

void round_moments_as_weights(const ScalarWork& work) {
  for (const Slot slot : kMoments)
    reference::round_nearest(work.record().storage.format(Slot::param).dtype, work.state(slot));
}

void hold_eps_in_fp16(ScalarWork& work) {
  double& eps = work.update.values.eps;
  eps = reference::nearest(DType::fp16, static_cast<float>(eps));
}

template <class Change>
void change_blocks(const ScalarWork& work, Slot slot, Change change) {
  if (!work.record().storage.has(slot)) return;
  const std::span<float> values = work.state(slot);
  const int block = work.record().storage.format(slot).block;
  const size_t length = block == kPerTensor ? values.size() : static_cast<size_t>(block);
  for (size_t begin = 0; begin < values.size(); begin += length) {
    const std::span<float> part = values.subspan(begin, std::min(length, values.size() - begin));
    const float amax = reference::largest_finite_magnitude(part);
    for (float& value : part) value = change(value, amax);
  }
}

void have_no_zero_code(const ScalarWork& work) {
  change_blocks(work, Slot::exp_avg,
                [](float value, float amax) { return value == 0 ? amax / 448 * 0x1p-10F : value; });
}

void scale_by_unguarded_maximum(const ScalarWork& work) {
  for (const Slot slot : kMoments) {
    change_blocks(work, slot, [](float value, float amax) {
      return std::isinf(448 / amax) ? std::numeric_limits<float>::quiet_NaN() : value;
    });
  }
}

void split_master(const ScalarWork& work) {
  if (!work.record().storage.has(Slot::master)) return;
  work.state(Slot::param) = work.state(Slot::master);
  reference::round_ties_away(work.record().storage.format(Slot::param).dtype,
                             work.state(Slot::param));
}

void forget_the_tensor(ScalarWork& work) { work.position.tensor = 0; }

}  // namespace

std::vector<Fault> arithmetic_faults() {
  return {
      {"B02-empty-tensor-last",
       "an empty last tensor leaves those before it unlaunched",
       "NVIDIA/TransformerEngine#3207",
       "step",
       {.plan = &launch_from_chunk_loop}},
      {"B03-empty-tensor-fills-table",
       "an empty tensor in the launch table's last slot skips its flush",
       "NVIDIA/TransformerEngine#3202",
       "step",
       {.plan = &launch_from_chunk_loop}},
      {"B04-strides-ignored",
       "a transposed gradient is read as if it were contiguous",
       "bitsandbytes-foundation/bitsandbytes#1187",
       "step",
       {.prepare = &read_columns_as_rows}},
      {"B05-first-dimension-as-length",
       "the first dimension is taken for the element count",
       "hpcaitech/ColossalAI#633",
       "step",
       {.prepare = &count_first_dimension}},
      {"B06-eps-before-correction",
       "folding the correction into the step size rescales eps",
       "pytorch/pytorch#22628",
       "step",
       {.prepare = &fold_correction_into_step_size},
       {},
       Fault::Host::scalar,
       {Algorithm::adam}},
      {"B07-decay-after-update",
       "decay is applied after the update",
       "bitsandbytes-foundation/bitsandbytes#2040",
       "step",
       {.prepare = &decay_after_update},
       {},
       Fault::Host::scalar,
       {Algorithm::adam, Algorithm::lion}},
      {"B08-shared-count",
       "one tensor's step count serves the whole batch",
       "deepspeedai/DeepSpeed#8471",
       "step",
       {.plan = &share_last_count},
       {},
       Fault::Host::scalar,
       {Algorithm::adam}},
      {"B09-betas-in-bf16",
       "the kernel's betas are cut to bf16",
       "tenstorrent/tt-metal#55935",
       "step",
       {.prepare = &cut_betas_to_bf16},
       {},
       Fault::Host::scalar,
       {Algorithm::adam}},
      {"B10-count-in-bf16",
       "a bf16 step count sticks at 256",
       "pytorch/ao#4915",
       "step",
       {.prepare = &count_in_bf16},
       {},
       Fault::Host::scalar,
       {Algorithm::adam}},
      {"B11-all-in-bf16",
       "bf16 weights get bf16 moments and no master",
       "areal-project/AReaL#1292",
       "drift",
       {.declare = &take_the_weights_dtype}},
      {"B12-second-moment-in-bf16",
       "a bf16 second moment, rounded to nearest, cannot decay",
       "whitecircle/halo#30",
       "drift",
       {.declare = &keep_second_moment_in_bf16},
       {},
       Fault::Host::scalar,
       {Algorithm::adam}},
      {"B13-decay-in-bf16",
       "decay is rounded to bf16 before the stochastic write",
       "Nerogar/OneTrainer#996",
       "rounding",
       {.prepare = &decay_in_bf16},
       {},
       Fault::Host::scalar,
       {Algorithm::adam, Algorithm::lion}},
      {"B14-no-master-for-bf16",
       "masters are made for fp16 weights only",
       "NVIDIA/apex#1728",
       "drift",
       {.declare = &drop_master}},
      {"B15-moments-through-bf16",
       "moments pass through the weights' dtype into fp32 buffers",
       "databricks/flashoptim#2",
       "step",
       {.finish = &round_moments_as_weights}},
      {"B16-eps-in-fp16",
       "eps is zero in fp16, which gives 0/0",
       "google-deepmind/optax#1755",
       "step",
       {.prepare = &hold_eps_in_fp16},
       {},
       Fault::Host::scalar,
       {Algorithm::adam}},
      {"B17-no-code-for-zero",
       "a quantised first moment cannot hold zero",
       "unslothai/unsloth-zoo#962",
       "step",
       {.finish = &have_no_zero_code},
       {},
       Fault::Host::scalar,
       {Algorithm::adam, Algorithm::lion}},
      {"B18-all-zero-block",
       "an all-zero FP8 block gets an infinite scale",
       "NVIDIA/Megatron-LM#7523",
       "step",
       {.finish = &scale_by_unguarded_maximum}},
      {"B19-undeclared-ties",
       "the parameter rounds ties away from zero, and does not say so",
       "NVIDIA/apex#1842",
       "step",
       {.finish = &split_master},
       {},
       Fault::Host::scalar,
       {Algorithm::adam, Algorithm::lion}},
      {"B20-shared-noise",
       "all tensors draw the same rounding noise",
       "karpathy/llm.c#597",
       "rounding",
       {.prepare = &forget_the_tensor}},
  };
}

}  // namespace optbench::subject
