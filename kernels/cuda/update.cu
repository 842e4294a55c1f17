// The fused step: one thread block per chunk, any number of tensors per launch.
#include <utility>

#include "kernels/codebook.h"
#include "kernels/cuda/grid.cuh"
#include "kernels/cuda/launch.h"
#include "kernels/cuda/packet.cuh"
#include "kernels/scales.h"
#include "kernels/variants.h"

namespace optbench::kernels::cuda {
namespace {

// Elements per thread, where the formats are known only at run time.
constexpr int kGeneralWidth = 16;

// Elements per thread: as few as fill 16 bytes of the narrowest array.
OPTBENCH_INLINE constexpr int width_of(const Variant& variant) {
  if (!variant.is_hot) return kGeneralWidth;
  const Formats& f = variant.formats;
  int narrowest = lesser(code_bytes(f.param), code_bytes(f.grad));
  for (int i = 0; i < variant.moments; ++i) narrowest = lesser(narrowest, code_bytes(f.moment[i]));
  return 16 / narrowest;
}

// Two resident blocks leave a thread 128 registers, which is too few for three moments.
OPTBENCH_INLINE constexpr int blocks_per_multiprocessor(int variant) {
  return variant_at(variant).moments > 2 ? 1 : 2;
}

// Spelling out what the variant fixes lets the compiler fold the switches on it.
template <int kVariant>
__device__ __forceinline__ Formats formats_of_variant(const Formats& at_run_time) {
  constexpr Variant kKnown = variant_at(kVariant);
  if constexpr (kKnown.is_hot) return kKnown.formats;
  Formats formats = at_run_time;
  OPTBENCH_UNROLL
  for (int i = kKnown.moments; i < kMostMoments; ++i) formats.moment[i] = Codec::none;
  return formats;
}

template <int kWidth>
struct Values {
  float of[kStateCount][kWidth];
};

// Turns a split master's codec into a constant, so that the choice is made once for a packet.
template <class Action>
__device__ __forceinline__ void with_split(Codec codec, Action action) {
  codec == Codec::kahan ? action(Codec::kahan) : action(Codec::remainder);
}

// Lanes past the run's end have code 0, which is not a codebook's zero, and must not raise a
// maximum.
template <int kWidth>
__device__ __forceinline__ void decode_moment(Codec codec, const Packet<kWidth>& packet,
                                              float scale, const Run& run,
                                              float (&values)[kWidth]) {
  if (!is_codebook(codec)) return decode_packet(codec, packet, scale, values);
  const CodeTable& table = code_table(codec);
  OPTBENCH_UNROLL
  for (int i = 0; i < kWidth; ++i)
    values[i] = value_of_code(table, packet.template get<uint8_t>(i), scale);
  if (run.wide) return;
  OPTBENCH_UNROLL
  for (int i = 0; i < kWidth; ++i) values[i] = i < run.count ? values[i] : 0;
}

// The new weight and moments of a run, unrounded. Lanes past its end hold zero or NaN.
template <int kVariant, int kWidth>
__device__ __forceinline__ void advance(const TensorWork& tensor, const void* gradient,
                                        const Formats& f, const Coefficients& c, float grad_scale,
                                        const float (&scale)[kStateCount], const Run& run,
                                        Values<kWidth>& x) {
  const bool whole_master = is_whole_master(f.master);
  const Codec weight_codec = whole_master ? f.master : f.param;
  Packet<kWidth> stored[kStateCount] = {};
  Packet<kWidth> grad{};
  load_packet(f.grad, gradient, run, grad);
  OPTBENCH_UNROLL
  for (int state = kFirstMoment; state < kStateCount; ++state) {
    if (state_codec(f, state) != Codec::none)
      load_packet(state_codec(f, state), tensor.state[state].codes, run, stored[state]);
  }
  const Packet<kWidth>& weight = stored[kWeight];
  load_packet(weight_codec, whole_master ? tensor.state[kWeight].codes : tensor.param, run,
              stored[kWeight]);

  if (is_split(f.master)) {
    Packet<kWidth> rest{};
    rest.template load<uint16_t>(tensor.state[kWeight].codes, run);
    with_split(f.master, [&](Codec as) {
      OPTBENCH_UNROLL
      for (int i = 0; i < kWidth; ++i) {
        x.of[kWeight][i] =
            join_master(as, {weight.template get<uint16_t>(i), rest.template get<uint16_t>(i)});
      }
    });
  } else {
    decode_packet(weight_codec, weight, scale[kWeight], x.of[kWeight]);
  }
  float g[kWidth];
  decode_packet(f.grad, grad, 1, g);
  OPTBENCH_UNROLL
  for (int state = kFirstMoment; state < kStateCount; ++state) {
    decode_moment(state_codec(f, state), stored[state], scale[state], run, x.of[state]);
  }
  const float signed_scale = grad_scale * c.sign;
  OPTBENCH_UNROLL
  for (int i = 0; i < kWidth; ++i) {
    float moments[kMostMoments];
    OPTBENCH_UNROLL
    for (int k = 0; k < kMostMoments; ++k) moments[k] = x.of[kFirstMoment + k][i];
    constexpr Variant kKnown = variant_at(kVariant);
    update_element<kKnown.formats.rule, kKnown.moments>(c, g[i] * signed_scale, x.of[kWeight][i],
                                                        moments);
    OPTBENCH_UNROLL
    for (int k = 0; k < kMostMoments; ++k) x.of[kFirstMoment + k][i] = moments[k];
  }
}

template <int kWidth>
__device__ __forceinline__ uint32_t largest(const float (&values)[kWidth]) {
  uint32_t amax = 0;
  OPTBENCH_UNROLL
  for (int i = 0; i < kWidth; ++i) amax = greater(amax, finite_magnitude_bits(values[i]));
  return amax;
}

// Publishes the new scale of `values`, and gives the one to encode them with.
template <int kWidth>
__device__ __forceinline__ float rescale(const TensorWork& tensor, const Formats& f, int state,
                                         const TensorMaxima& maxima, const Run& run,
                                         const float (&values)[kWidth]) {
  const bool by_block = f.scaling == Scaling::block;
  // The new scale depends on every neighbour's load of the old one, so it cannot overtake them.
  const uint32_t amax =
      by_block ? max_over_lanes(largest(values), tensor.block / kWidth) : maxima.amax_bits[state];
  const Scale scale = scale_for(state_codec(f, state), amax);
  if (run.count > 0 && (by_block ? (run.first & (tensor.block - 1)) : run.first) == 0) {
    tensor.state[state].scales[by_block ? run.first >> (__ffs(tensor.block) - 1) : 0] =
        scale.decode;
  }
  return scale.encode;
}

template <int kWidth>
__device__ __forceinline__ void draw_for_run(uint64_t key, const IndexMap& map, int64_t first,
                                             uint32_t (&draws)[kWidth]) {
  const LogicalIndex start = locate(map, first);
  int64_t index = start.index;
  auto contiguous = static_cast<int>(lesser<int64_t>(start.contiguous, kWidth));
  OPTBENCH_UNROLL
  for (int i = 0; i < kWidth; ++i) {
    if (i == contiguous) {
      index += map.stride - map.run;
      contiguous += static_cast<int>(lesser<int64_t>(map.run, kWidth));
    }
    draws[i] = draw(key, index + i);
  }
}

template <int kWidth>
__device__ __forceinline__ void store_state(const TensorWork& tensor, const Formats& f,
                                            const Coefficients& c, int state,
                                            const TensorMaxima& maxima, const Run& run,
                                            float (&values)[kWidth]) {
  const bool in_param = state == kWeight && f.master == Codec::none;
  const Codec codec = in_param ? f.param : state_codec(f, state);
  void* codes = in_param ? tensor.param : tensor.state[state].codes;
  if (is_scaled(codec)) {
    const float scale = rescale(tensor, f, state, maxima, run, values);
    if (state != kWeight && is_codebook(codec)) {
      const CodeTable& table = code_table(codec);
      store_packet_of<kWidth, uint8_t>(
          codes, run, [&](int i) { return nearest_code(table, values[i], scale); });
      return;
    }
    OPTBENCH_UNROLL
    for (int i = 0; i < kWidth; ++i) values[i] *= scale;
  }
  if (f.stochastic && codec != Codec::fp32) {
    uint32_t draws[kWidth];
    draw_for_run(rounding_key(c.seed, state, tensor.id, c.step), tensor.logical, run.first, draws);
    store_packet<kWidth>(codec, codes, run, [&](Codec as, int i) {
      return encode_stochastic(as, values[i], draws[i]);
    });
  } else {
    store_packet<kWidth>(codec, codes, run,
                         [&](Codec as, int i) { return encode_nearest(as, values[i]); });
  }
}

template <int kWidth>
__device__ __forceinline__ void store_weight(const TensorWork& tensor, const Formats& f,
                                             const Coefficients& c, const TensorMaxima& maxima,
                                             const Run& run, float (&p)[kWidth]) {
  if (is_split(f.master)) {
    with_split(f.master, [&](Codec as) {
      store_packet_of<kWidth, uint16_t>(tensor.param, run,
                                        [&](int i) { return split_master(as, p[i]).param; });
      store_packet_of<kWidth, uint16_t>(tensor.state[kWeight].codes, run,
                                        [&](int i) { return split_master(as, p[i]).rest; });
    });
    return;
  }
  if (f.master != Codec::none && f.param != Codec::none) {
    store_packet<kWidth>(f.param, tensor.param, run,
                         [&](Codec as, int i) { return encode_nearest(as, p[i]); });
  }
  store_state(tensor, f, c, kWeight, maxima, run, p);
}

__device__ __forceinline__ int64_t chunk_end(const TensorWork& tensor, const Chunk& chunk) {
  return lesser(tensor.length, (chunk.index + int64_t{1}) * kChunkLength);
}

template <int kVariant, int kWidth>
__device__ __forceinline__ void update_run(const TensorWork& tensor, const void* grad,
                                           const Formats& f, const Coefficients& c,
                                           float grad_scale, const TensorMaxima& maxima,
                                           const Run& run) {
  float scale[kStateCount] = {};
  OPTBENCH_UNROLL
  for (int state = 0; state < kStateCount; ++state) {
    if (!is_scaled(state_codec(f, state)) || run.count == 0) continue;
    scale[state] = f.scaling == Scaling::block
                       ? tensor.state[state].scales[run.first >> (__ffs(tensor.block) - 1)]
                       : maxima.old_scale[state];
  }
  Values<kWidth> x{};
  advance<kVariant>(tensor, grad, f, c, grad_scale, scale, run, x);
  store_weight(tensor, f, c, maxima, run, x.of[kWeight]);
  OPTBENCH_UNROLL
  for (int state = kFirstMoment; state < kStateCount; ++state) {
    if (state_codec(f, state) != Codec::none)
      store_state(tensor, f, c, state, maxima, run, x.of[state]);
  }
}

template <int kVariant>
__global__ void __launch_bounds__(kThreads, blocks_per_multiprocessor(kVariant))
    update_kernel(const UpdateArguments arguments) {
  constexpr int kWidth = width_of(variant_at(kVariant));
  constexpr int64_t kTile = int64_t{kThreads} * kWidth;
  if (arguments.outcome->skipped) return;
  const float grad_scale = arguments.outcome->grad_scale;
  const Chunk chunk = arguments.work.chunks[blockIdx.x];
  const TensorInput input = arguments.work.inputs[chunk.tensor];
  if (input.grad == nullptr) return;
  const TensorWork& tensor = arguments.work.tensors[chunk.tensor];
  const TensorMaxima& maxima = arguments.maxima[chunk.tensor];
  const Formats f = formats_of_variant<kVariant>(tensor.formats);
  const Coefficients& c = arguments.rules[input.rule];
  const bool aligned = is_aligned(tensor.param) && is_aligned(input.grad);
  const int64_t end = chunk_end(tensor, chunk);
  const int64_t own = int64_t{threadIdx.x} * kWidth;

  int64_t tile = chunk.index * kChunkLength;
  if constexpr (variant_at(kVariant).is_hot) {
    // Whole, aligned tiles have a loop with no narrow access. Copies that no store can alias keep
    // its loads from waiting for their addresses.
    const TensorWork held = tensor;
    const Coefficients rule = c;
    OPTBENCH_KEEP_LOOP
    for (; aligned && tile + kTile <= end; tile += kTile)
      update_run<kVariant, kWidth>(held, input.grad, f, rule, grad_scale, maxima,
                                   {tile + own, kWidth, true});
  }
  // The bounds are the same for the whole block: threads past the end still join the shuffles.
  OPTBENCH_KEEP_LOOP
  for (; tile < end; tile += kTile)
    update_run<kVariant, kWidth>(tensor, input.grad, f, c, grad_scale, maxima,
                                 run_at<kWidth>(tile + own, end, aligned));
}

template <int kVariant>
__global__ void __launch_bounds__(kThreads, blocks_per_multiprocessor(kVariant))
    measure_kernel(const UpdateArguments arguments) {
  constexpr int kWidth = kGeneralWidth;
  if (arguments.outcome->skipped) return;
  const Chunk chunk = arguments.work.chunks[blockIdx.x];
  const TensorInput input = arguments.work.inputs[chunk.tensor];
  if (input.grad == nullptr) return;
  const TensorWork& tensor = arguments.work.tensors[chunk.tensor];
  TensorMaxima& maxima = arguments.maxima[chunk.tensor];
  const Formats f = formats_of_variant<kVariant>(tensor.formats);
  const bool aligned = is_aligned(tensor.param) && is_aligned(input.grad);
  const int64_t end = chunk_end(tensor, chunk);

  float scale[kStateCount] = {};
  uint32_t amax[kStateCount] = {};
  OPTBENCH_UNROLL
  for (int state = 0; state < kStateCount; ++state) {
    if (is_scaled(state_codec(f, state))) scale[state] = tensor.state[state].scales[0];
  }
  for (int64_t tile = chunk.index * kChunkLength; tile < end; tile += int64_t{kThreads} * kWidth) {
    const Run run = run_at<kWidth>(tile + int64_t{threadIdx.x} * kWidth, end, aligned);
    Values<kWidth> x{};
    advance<kVariant>(tensor, input.grad, f, arguments.rules[input.rule],
                      arguments.outcome->grad_scale, scale, run, x);
    OPTBENCH_UNROLL
    for (int state = 0; state < kStateCount; ++state) {
      amax[state] = greater(amax[state], largest(x.of[state]));
    }
  }
  OPTBENCH_UNROLL
  for (int state = 0; state < kStateCount; ++state) {
    if (!is_scaled(state_codec(f, state))) continue;
    const uint32_t warp_amax = max_over_lanes(amax[state], kWarp);
    if (threadIdx.x % kWarp == 0) atomicMax(&maxima.amax_bits[state], warp_amax);
    if (chunk.index == 0 && threadIdx.x == 0) maxima.old_scale[state] = scale[state];
  }
}

struct KernelPair {
  void (*measure)(UpdateArguments);
  void (*update)(UpdateArguments);
};

template <int... kVariants>
KernelPair kernels_of(int variant, std::integer_sequence<int, kVariants...> /*all*/) {
  const KernelPair pairs[] = {
      {&measure_kernel<general_variant(kVariants)>, &update_kernel<kVariants>}...};
  return pairs[variant];
}

KernelPair kernels_of(int variant) {
  return kernels_of(variant, std::make_integer_sequence<int, kVariantCount>());
}

}  // namespace

cudaError_t launch_measure(int variant, const UpdateArguments& arguments, cudaStream_t stream) {
  return launch(kernels_of(variant).measure, arguments.work.count, kThreads, stream, arguments);
}

cudaError_t launch_update(int variant, const UpdateArguments& arguments, cudaStream_t stream) {
  return launch(kernels_of(variant).update, arguments.work.count, kThreads, stream, arguments);
}

cudaError_t probe_kernels() {
  cudaFuncAttributes attributes{};
  return cudaFuncGetAttributes(&attributes, kernels_of(0).measure);
}

}  // namespace optbench::kernels::cuda
