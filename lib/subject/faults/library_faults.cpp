// Faults in the library's launches, collectives and sharded checkpoints. They assume that the back
// end's memory is the host's.
#include <cstring>

#include "lib/comm/host_values.h"
#include "lib/optim/state_layout.h"
#include "lib/subject/faults/fault.h"

namespace optbench::subject {
namespace {

using optim::BufferLayout;
using optim::GradientFinaliser;
using optim::RankBuffers;
using Proceed = std::function<void()>;

// A length of 2^31 or more becomes negative, so that no element is updated.
void hold_length_in_32_bits(kernels::TensorWork& work, int /*rank*/) {
  work.length = std::max(static_cast<int32_t>(work.length), 0);
}

void seed_by_rank(kernels::TensorWork& work, int rank) {
  work.id += static_cast<uint32_t>(rank) << 20;
}

template <class Counts>
double sum_over_world(const RankBuffers& rank, Counts counts, int only_of_ep_index = -1) {
  double own = 0;
  for (size_t index = 0; index < rank.parameters.size(); ++index) {
    std::vector<float> values(counts(index) ? static_cast<size_t>(rank.owned(index).length) : 0);
    unpack(rank.parameters[index].grad_dtype, rank.owned_gradient(index), values);
    for (const double value : values) own += value * value;
  }
  double sum = 0;
  int other = 0;
  for (const double part : comm::gather_values(*rank.groups.world, "a wrong norm", own)) {
    const int ep_index = rank.groups.mesh.index(comm::GroupKind::ep, other++);
    if (only_of_ep_index < 0 || ep_index == only_of_ep_index) sum += part;
  }
  return sum;
}

template <bool (*kCounts)(const RankBuffers&, size_t)>
void count_wrongly(GradientFinaliser& gradients, FaultMemory& memory) {
  gradients.run_all();
  memory.sum_of_squares =
      sum_over_world(gradients.rank(), std::bind_front(kCounts, std::cref(gradients.rank())));
}

bool on_every_tp_rank(const RankBuffers& rank, size_t index) {
  return rank.is_counted(index) || rank.position.tp > 0;
}

bool on_both_stages(const RankBuffers& rank, size_t index) {
  return rank.is_counted(index) || rank.parameters[index].placement.tie == optim::Tie::copy;
}

bool experts_as_duplicates(const RankBuffers& rank, size_t index) {
  return rank.is_counted(index) &&
         !(rank.parameters[index].placement.is_expert && rank.position.tp > 0);
}

void count_own_experts(GradientFinaliser& gradients, FaultMemory& memory) {
  gradients.run_all();
  const RankBuffers& rank = gradients.rank();
  const auto counted = [&](bool experts) {
    return [&rank, experts](size_t index) {
      return rank.is_counted(index) && rank.parameters[index].placement.is_expert == experts;
    };
  };
  memory.sum_of_squares = sum_over_world(rank, counted(false));
  memory.sum_of_squares += sum_over_world(
      rank, counted(true), rank.groups.mesh.index(comm::GroupKind::ep, rank.groups.world->rank()));
}

// Replaces the ranks' gathered parts of the norm with the wrong sum in `memory`.
void replace_norm(const Call& call, const Proceed& proceed, FaultMemory& memory) {
  proceed();
  if (call.what != "the gradient norm") return;
  const std::span parts(static_cast<kernels::PartialNorm*>(call.result),
                        1 + call.sent_bytes / sizeof(kernels::PartialNorm));
  for (kernels::PartialNorm& part : parts) part.sum_of_squares = 0;
  parts.front().sum_of_squares = memory.sum_of_squares;
}

void average_experts_over_their_own_group(GradientFinaliser& gradients, FaultMemory& /*memory*/) {
  gradients.run_all();
  const RankBuffers& rank = gradients.rank();
  for (size_t index = 0; index < rank.parameters.size(); ++index) {
    if (!rank.parameters[index].placement.is_expert) continue;
    rank.backend->accumulate({optim::codec_of(rank.parameters[index].grad_dtype),
                              rank.owned_gradient(index), nullptr, rank.owned(index).length,
                              static_cast<float>(rank.groups.mesh.ep)});
  }
}

void note_own_tokens(const Call& call, const Proceed& proceed, FaultMemory& memory) {
  if (call.what == "the token count")
    std::memcpy(&memory.tokens, call.own_part.data(), sizeof memory.tokens);
  proceed();
}

void divide_by_own_tokens(GradientFinaliser& gradients, FaultMemory& memory) {
  gradients.divisor();
  gradients.scale(1 / static_cast<double>(std::max<int64_t>(memory.tokens, 1)));
  gradients.sum_over_data_parallel();
  gradients.scale(1.0 / gradients.rank().groups.dp_cp->size());
}

void omit_the_tp_sum(GradientFinaliser& gradients, FaultMemory& /*memory*/) {
  const int64_t divisor = gradients.divisor();
  gradients.sum_over_data_parallel();
  gradients.sum_tied_embeddings();
  gradients.scale(1 / static_cast<double>(divisor));
}

void quantise_by_shard_size(LibrarySetup& setup, const comm::Mesh& mesh) {
  if (element_count(setup.roles.front().shape) / mesh.world() >= 4096) return;
  setup.options.formats.exp_avg = setup.options.formats.exp_avg_sq = DType::fp32;
}

void count_steps(GradientFinaliser& gradients, FaultMemory& memory) {
  gradients.run_all();
  ++memory.steps;
}

// The trainer forces a gather on every fourth step, when the shared buffer holds cleared gradients.
void gather_before_restaging(const Call& call, const Proceed& proceed, FaultMemory& memory) {
  if (call.what != optim::kParameterGather || memory.steps == 0 || memory.steps % 4 != 0)
    return proceed();
  const std::vector<std::byte> own(call.own_part.begin(), call.own_part.end());
  std::ranges::fill(call.own_part, std::byte{0});
  proceed();
  std::ranges::copy(own, call.own_part.begin());
}

// The last group gets the step count of a rank that holds none of it, and so never stepped it.
void take_an_idle_ranks_count(optim::ShardedStateDict& state) {
  const std::optional<int64_t> common = std::exchange(state.progress.common_step, std::nullopt);
  for (auto& entry : state.progress.tensors) {
    optim::Progress::Tensor& tensor = entry.second;
    if (!tensor.step) tensor.step = common;
    if (tensor.group + 1 == state.progress.param_groups.size()) tensor.step = 1;
  }
}

// The second half of the pieces is shifted, as buckets are after one that ends in padding.
void slice_with_padded_offsets(optim::ShardedStateDict& state) {
  constexpr ptrdiff_t kPaddingBytes = 64;
  for (size_t piece = state.pieces.size() / 2; piece < state.pieces.size(); ++piece) {
    for (auto& [key, array] : state.pieces[piece].arrays) {
      if (!key.starts_with("exp_avg")) continue;
      const size_t length = array.bytes.size();
      array.bytes.erase(array.bytes.begin(),
                        array.bytes.begin() + std::min(kPaddingBytes, std::ssize(array.bytes)));
      array.bytes.resize(length);
    }
  }
}

void orthogonalise_shards_apart(LibrarySetup& setup, const comm::Mesh& /*mesh*/) {
  setup.options.muon_tp_mode = optim::TpMode::blockwise;
}

// The polynomial x leaves the normalised momentum as it is.
void run_no_iteration(LibrarySetup& setup, const comm::Mesh& /*mesh*/) {
  for (ParamGroup& member : setup.members) {
    if (member.values.algorithm != Algorithm::muon) continue;
    member.values.choose("coefficient_type", "simple");
    for (const auto& [field, value] : {std::pair{"a", 1.0}, {"b", 0.0}, {"c", 0.0}})
      member.values.set(field, value);
  }
}

// Each kind is taken to be a third of the rows, whichever way the weight really holds them.
void split_qkv_by_rows(LibrarySetup& setup, const comm::Mesh& /*mesh*/) {
  for (TensorRole& role : setup.roles) {
    if (role.matrices && role.shape[0] % 3 == 0)
      role.matrices = MatrixLayout{3, role.shape[0] / 3, role.shape[1]};
  }
}

void floor_the_norm_high(LibrarySetup& setup, const comm::Mesh& /*mesh*/) {
  for (ParamGroup& member : setup.members) {
    if (member.values.algorithm == Algorithm::muon) member.values.eps = 1e-7;
  }
}

// The owner of a matrix has the other ranks' gradients for its first half only.
void reduce_half_of_each_matrix(GradientFinaliser& gradients, FaultMemory& /*memory*/) {
  const RankBuffers& rank = gradients.rank();
  for (size_t index = 0; index < rank.parameters.size(); ++index) {
    const BufferLayout::Place& place = rank.layout.places[index];
    if (!place.owner || place.owner == rank.member_for(index)) continue;
    const optim::Parameter& parameter = rank.parameters[index];
    const int64_t half = place.range.length / 2;
    rank.backend->clear(comm::bytes_at(parameter.grad) + byte_size(parameter.grad_dtype, half),
                        byte_size(parameter.grad_dtype, place.range.length - half));
  }
  gradients.run_all();
}

}  // namespace

std::vector<Fault> library_faults() {
  std::vector<Fault> all{
      {"B01-length-in-32-bits",
       "a launch holds a tensor's length in 32 bits",
       "deepspeedai/DeepSpeed#7640",
       "step",
       {},
       {.launch = &hold_length_in_32_bits},
       Fault::Host::library},
      {"B21-unseeded-noise",
       "replicas draw their own rounding noise",
       "Koratahiu/Advanced_Optimizers#7",
       "replicas",
       {},
       {.launch = &seed_by_rank}},
      {"B28-replicas-in-the-norm",
       "replicated weights enter the norm once for each tp rank",
       "ROCm/TransformerEngine#715",
       "grad_norm",
       {},
       {.finalise = &count_wrongly<&on_every_tp_rank>, .watch = &replace_norm}},
      {"B29-tied-weight-twice",
       "a tied embedding enters the norm on both stages",
       "NVIDIA/Megatron-LM#7227",
       "grad_norm",
       {},
       {.finalise = &count_wrongly<&on_both_stages>, .watch = &replace_norm}},
      {"B30-experts-filtered-out",
       "the filter for dense duplicates drops experts from the norm",
       "radixark/Megatron-LM#80",
       "grad_norm",
       {},
       {.finalise = &count_wrongly<&experts_as_duplicates>, .watch = &replace_norm}},
      {"B31-norm-not-over-ep",
       "the norm is not summed over ep",
       "NVIDIA-NeMo/Automodel#3816",
       "replicas",
       {},
       {.finalise = &count_own_experts, .watch = &replace_norm}},
      {"B32-experts-too-large",
       "expert gradients are averaged over expert dp only",
       "NVIDIA/Megatron-LM#5956",
       "topology",
       {},
       {.finalise = &average_experts_over_their_own_group}},
      {"B33-own-token-count",
       "each cp rank divides by its own token count",
       "NVIDIA/Megatron-LM#7513",
       "topology",
       {},
       {.finalise = &divide_by_own_tokens, .watch = &note_own_tokens}},
      {"B34-no-tp-sum",
       "sequence-parallel gradients are not summed over tp",
       "NVIDIA-NeMo/RL#3716",
       "replicas",
       {},
       {.finalise = &omit_the_tp_sum}},
      {"B35-precision-by-shard",
       "the local shard's size chooses between 8-bit and fp32 state",
       "pytorch/ao#4912",
       "topology",
       {},
       {.set_up = &quantise_by_shard_size}},
      {"B36-stale-gather",
       "a forced gather reads a buffer that gradients share",
       "NVIDIA/Megatron-LM#5236",
       "replicas",
       {},
       {.finalise = &count_steps, .watch = &gather_before_restaging}},
      {"B37-idle-ranks-count",
       "a group resumes with the count of a rank that never stepped it",
       "NVIDIA/TransformerEngine#1986",
       "resume",
       {},
       {.load = &take_an_idle_ranks_count}},
      {"B40-padded-offsets",
       "a save slices unpadded state with padded offsets",
       "NVIDIA/Megatron-LM#5077",
       "resume",
       {},
       {.load = &slice_with_padded_offsets}},
      {"M01-shards-apart",
       "tp shards of a matrix are orthogonalised apart",
       "deepspeedai/DeepSpeed#8437",
       "reference",
       {},
       {.set_up = &orthogonalise_shards_apart}},
      {"M02-half-reduced-matrix",
       "a matrix is orthogonalised with half of its gradient reduced",
       "deepspeedai/DeepSpeed#7807",
       "topology",
       {},
       {.finalise = &reduce_half_of_each_matrix}},
      {"M03-no-iteration",
       "the momentum is never orthogonalised",
       "deepspeedai/DeepSpeed#8442",
       "reference",
       {},
       {.set_up = &run_no_iteration},
       Fault::Host::library},
      {"M04-qkv-split-wrongly",
       "a fused QKV weight is split in the wrong places",
       "NVIDIA/Megatron-LM#4728",
       "reference",
       {},
       {.set_up = &split_qkv_by_rows},
       Fault::Host::library},
      {"M05-norm-under-eps",
       "a small momentum is divided by eps and not by its norm",
       "NVIDIA-NeMo/Emerging-Optimizers#229",
       "reference",
       {},
       {.set_up = &floor_the_norm_high},
       Fault::Host::library},
  };
  for (Fault& fault : all) {
    if (fault.host != Fault::Host::library) fault.host = Fault::Host::ranks;
  }
  return all;
}

}  // namespace optbench::subject
