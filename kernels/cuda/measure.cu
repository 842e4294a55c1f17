// The first pass under Scaling::tensor: it finds each scaled state's new maximum, and stores no
// state.
#include <utility>

#include "kernels/cuda/tile.cuh"

namespace optbench::kernels::cuda {
namespace {

// A new weight needs every array, and a coupled decay brings the old weight into the moments.
// Otherwise a moment needs only its old value and the gradient. Amsgrad's maximum also needs the
// second moment, but those two have one format.
__device__ __forceinline__ void drop_unneeded(bool is_coupled, ChunkArrays& arrays) {
  if (arrays.state[kWeight].is_scaled()) return;
  if (!is_coupled) arrays.state[kWeight] = arrays.beside = Codec::none;
  OPTBENCH_UNROLL
  for (int state = kFirstMoment; state < kStateCount; ++state) {
    if (!arrays.state[state].is_scaled()) arrays.state[state] = Codec::none;
  }
}

// A hot variant is never given a rule with a coupled decay.
template <int kVariant>
__global__ void __launch_bounds__(kTileThreads, resident_blocks(kVariant))
    measure_kernel(const UpdateArguments arguments) {
  constexpr bool kIsHot = gpu_variant_at(kVariant).is_hot;
  // This pass reads as little as 4 bytes for an element, so it takes more rows to keep as many
  // bytes in flight as the update does. The general kernel has no registers for them.
  constexpr int kRows = kIsHot ? 4 : 2;
  const uint32_t index = warp_index(kTileThreads);
  if (index >= arguments.work.count) return;
  const Chunk chunk = arguments.work.chunks[index];
  const TensorInput input = arguments.work.inputs[chunk.tensor];
  if (arguments.outcome->skipped || input.grad == nullptr) return;
  const TensorWork& tensor = arguments.work.tensors[chunk.tensor];
  TensorMaxima& maxima = arguments.maxima[chunk.tensor];
  Coefficients c = arguments.rules[input.rule];
  if (kIsHot) c.coupled = false;
  const float grad_scale = arguments.outcome->grad_scale * c.sign;

  Formats f = formats_of_variant<kVariant>(tensor.formats);
  f.scaling = Scaling::tensor;
  ChunkArrays opened = open_chunk(tensor, f, chunk, input.grad, nullptr);
  drop_unneeded(c.coupled, opened);

  float amax[kStateCount] = {};
  for_each_tile<kVariant, kRows>(opened, [&](const ChunkArrays& arrays, const Tile<kRows>& tile) {
    TileCodes<kRows> codes{};
    load_tile(arrays, tile, codes);
    TileValues<kRows> x = {};
    advance_tile<kVariant>(arrays, c, grad_scale, arrays.state[kWeight].is_scaled(), codes, x);
    OPTBENCH_UNROLL
    for (int state = 0; state < kStateCount; ++state) {
      OPTBENCH_UNROLL
      for (const GroupValues& values : x[state])
        amax[state] = largest_finite_magnitude(values, amax[state]);
    }
  });
  // Each scaled state is published by the lane of its number.
  bool publishes = false;
  uint32_t own_amax = 0;
  OPTBENCH_UNROLL
  for (int state = 0; state < kStateCount; ++state) {
    if (!opened.state[state].is_scaled()) continue;
    const uint32_t of_warp = __reduce_max_sync(kWholeWarp, bits_of(amax[state]));
    if (lane_index() != state) continue;
    publishes = true;
    own_amax = of_warp;
  }
  if (!publishes) return;
  if (chunk.index == 0) maxima.old_scale[lane_index()] = *opened.at->scales[lane_index()];
  raise_maximum(&maxima.amax_bits[lane_index()], own_amax);
}

// Of the hot variants, only those under Scaling::tensor get a measuring kernel.
constexpr int measuring_variant(int variant) {
  return gpu_variant_at(variant).formats.scaling == Scaling::tensor ? variant
                                                                    : general_gpu_variant(variant);
}

template <int... kVariants>
auto measure_kernel_of(int variant, std::integer_sequence<int, kVariants...> /*all*/) {
  void (*const kernels[])(UpdateArguments) = {&measure_kernel<measuring_variant(kVariants)>...};
  return kernels[variant];
}

}  // namespace

cudaError_t launch_measure(int variant, bool any_coupled, const UpdateArguments& arguments,
                           cudaStream_t stream) {
  return launch_on_chunks(measure_kernel_of(any_coupled ? general_gpu_variant(variant) : variant,
                                            std::make_integer_sequence<int, kGpuVariantCount>()),
                          arguments, stream);
}

}  // namespace optbench::kernels::cuda
