// The FP8 cast: one thread block per patch, any number of matrices per launch.
#include "kernels/cuda/conversions.cuh"
#include "kernels/cuda/launch.h"

namespace optbench::kernels::cuda {
namespace {

// Each warp takes a band of a patch's rows.
constexpr int kBandRows = 8;
constexpr int kPatchWarps = kPatchSide / kBandRows;
constexpr int kPatchThreads = kPatchWarps * kWarp;
static_assert(kRowLength == kPatchSide);

// A warp's rows of a patch. Rows past the matrix's last count as zeros.
struct Band {
  int64_t first_row;
  int64_t first_column;
  int64_t pitch;
  int rows;     // those within the matrix
  Group group;  // this lane's, in each row
  bool has_whole_groups;

  __device__ __forceinline__ Band(const CastWork& work, uint32_t patch) : pitch(work.columns) {
    const auto across = static_cast<uint32_t>(patches_along(pitch));
    first_row = patch / across * kPatchSide + threadIdx.x / kWarp * kBandRows;
    first_column = patch % across * kPatchSide;
    rows = static_cast<int>(greater<int64_t>(lesser<int64_t>(work.rows - first_row, kBandRows), 0));
    group = group_at(lane_index() * kGroupLength,
                     static_cast<uint32_t>(lesser(int64_t{kPatchSide}, pitch - first_column)));
    has_whole_groups = pitch % kGroupLength == 0 && is_aligned(work.codes, kGroupLength);
  }

  // Calls visit(row, origin + the index of the row's first element) for each row.
  template <class Position, class Visit>
  __device__ __forceinline__ void for_each_row(Position origin, Visit visit) const {
    Position at = origin + (first_row * pitch + first_column);
    OPTBENCH_UNROLL
    for (int row = 0; row < kBandRows; ++row, at += pitch) {
      if (row < rows) visit(row, at);
    }
  }
};

using BandValues = GroupValues[kBandRows];

__device__ __forceinline__ float scale_at(const CastWork& work, int64_t index) {
  return work.master.scales[index >> work.master_block_shift];
}

template <Codec kMaster>
__device__ __forceinline__ void load_band_by(WholeGroup /*access*/, const CastWork& work,
                                             const Band& band, BandValues& values) {
  Packet packets[kBandRows] = {};
  band.for_each_row(static_cast<const CodeOf<kMaster>*>(work.master.codes) + band.group.first,
                    [&](int row, const auto* codes) { packets[row].load(codes); });
  float scales[kBandRows] = {};
  if (is_scaled(kMaster)) {
    band.for_each_row(int64_t{band.group.first},
                      [&](int row, int64_t index) { scales[row] = scale_at(work, index); });
  }
  OPTBENCH_UNROLL
  for (int row = 0; row < kBandRows; ++row) {
    decode_packet<kMaster>(packets[row], values[row]);
    OPTBENCH_UNROLL
    for (float& value : values[row]) value = is_scaled(kMaster) ? value * scales[row] : value;
  }
}

// The master's blocks run over the flattened matrix, so here each slot may have another scale.
template <Codec kMaster>
__device__ __forceinline__ void load_band_by(OneSlot access, const CastWork& work, const Band& band,
                                             BandValues& values) {
  const uint32_t offset = access.index_in(band.group);
  uint32_t loaded[kBandRows] = {};
  band.for_each_row(static_cast<const CodeOf<kMaster>*>(work.master.codes) + offset,
                    [&](int row, const auto* code) { loaded[row] = *code; });
  OPTBENCH_UNROLL
  for (int row = 0; row < kBandRows; ++row) {
    OPTBENCH_UNROLL
    for (int i = 0; i + 1 < kGroupLength; ++i) values[row][i] = values[row][i + 1];
    values[row][kGroupLength - 1] = decode(kMaster, loaded[row]);
  }
  if (!is_scaled(kMaster)) return;
  band.for_each_row(int64_t{offset}, [&](int row, int64_t index) {
    values[row][kGroupLength - 1] *= scale_at(work, index);
  });
}

template <Codec kMaster>
__device__ __forceinline__ void load_band(const CastWork& work, const Band& band,
                                          BandValues& values) {
  for_each_access(band.has_whole_groups,
                  [&](auto access) { load_band_by<kMaster>(access, work, band, values); });
}

// Every thread of the block must call this exactly once, because it synchronises them.
__device__ __forceinline__ uint32_t patch_amax(const BandValues& values) {
  __shared__ uint32_t warp_maxima[kPatchWarps];
  float amax = 0;
  OPTBENCH_UNROLL
  for (const GroupValues& row : values) amax = largest_magnitude(row, amax);
  const uint32_t of_warp = __reduce_max_sync(kWholeWarp, bf16_magnitude_bits(amax));
  if (lane_index() == 0) warp_maxima[threadIdx.x / kWarp] = of_warp;
  __syncthreads();
  return __reduce_max_sync(kWholeWarp, warp_maxima[lane_index() % kPatchWarps]);
}

// For the recipes whose blocks lie within a row: publishes the scales of the band's blocks, and
// gives the factors of the lane's groups.
__device__ __forceinline__ void scale_rows(const CastWork& work, const Band& band,
                                           const BandValues& values, float (&factors)[kBandRows]) {
  uint32_t maxima[kBandRows];
  OPTBENCH_UNROLL
  for (int row = 0; row < kBandRows; ++row)
    maxima[row] = bits_of(largest_magnitude(values[row], 0));
  const auto lanes = static_cast<int>(block_columns(work.scaling) / kGroupLength);
  const uint32_t amax = bf16_magnitude_bits(float_of(max_of_own_row(maxima, lanes)));
  const int own_row = lane_index() % kBandRows;
  const int first_lane = lane_index() - own_row;
  const int64_t row = band.first_row + own_row;
  const int64_t column = band.first_column + first_lane * kGroupLength;
  const bool publishes =
      own_row < band.rows && column < band.pitch && (first_lane & (lanes - 1)) == 0;
  const float factor = block_multiplier(work, amax, scale_index(work, row, column), publishes);
  OPTBENCH_UNROLL
  for (int i = 0; i < kBandRows; ++i) factors[i] = from_owner_of_row<kBandRows>(factor, i);
}

// For the other recipes: the factor of the whole patch.
__device__ __forceinline__ float scale_patch(const CastWork& work, const Band& band, bool is_first,
                                             const BandValues& values, uint32_t* matrix_amax) {
  const uint32_t amax = work.scaling == CastScaling::tensorwise ? *matrix_amax : patch_amax(values);
  if (work.scaling == CastScaling::delayed && threadIdx.x == 0) atomicMax(matrix_amax, amax);
  return block_multiplier(work, amax, scale_index(work, band.first_row, band.first_column),
                          threadIdx.x == 0 && (is_first || !covers_matrix(work.scaling)));
}

__device__ __forceinline__ bool is_due(const CastArguments& arguments, const CastWork& work) {
  if (arguments.outcome == nullptr) return true;
  return !arguments.outcome->skipped && arguments.inputs[work.tensor].grad != nullptr;
}

template <Codec kMaster>
__global__ void __launch_bounds__(kPatchThreads, 2)
    measure_patch_kernel(const CastArguments arguments) {
  const Chunk patch = arguments.patches[blockIdx.x];
  const CastWork work = arguments.casts[patch.tensor];
  if (!is_due(arguments, work)) return;
  BandValues values = {};
  load_band<kMaster>(work, Band(work, patch.index), values);
  const uint32_t amax = patch_amax(values);
  if (threadIdx.x == 0) atomicMax(&arguments.amax_bits[work.tensor], amax);
}

template <Codec kMaster>
__global__ void __launch_bounds__(kPatchThreads, 2)
    cast_patch_kernel(const CastArguments arguments) {
  const Chunk patch = arguments.patches[blockIdx.x];
  const CastWork& work = arguments.casts[patch.tensor];
  // The copy's fields are loaded at once. Later steps read `work`, and so hold no registers here.
  const CastWork copy = work;
  const Band band(copy, patch.index);
  if (!is_due(arguments, copy)) return;
  BandValues values = {};
  load_band<kMaster>(copy, band, values);
  float factors[kBandRows];
  if (work.scaling == CastScaling::row_128 || work.scaling == CastScaling::mx_32) {
    scale_rows(work, band, values, factors);
  } else {
    const float factor =
        scale_patch(work, band, patch.index == 0, values, &arguments.amax_bits[work.tensor]);
    OPTBENCH_UNROLL
    for (float& of_row : factors) of_row = factor;
  }
  Packet packets[kBandRows];
  OPTBENCH_UNROLL
  for (int row = 0; row < kBandRows; ++row) packets[row] = cast_to_fp8(values[row], factors[row]);
  for_each_access(band.has_whole_groups, [&](auto access) {
    band.for_each_row(copy.codes, [&](int row, uint8_t* codes) {
      store_group(access, codes, band.group, packets[row]);
    });
  });
}

__global__ void advance_scales_kernel(const CastArguments arguments) {
  const CastWork& work = arguments.casts[blockIdx.x];
  if (work.scaling == CastScaling::delayed && is_due(arguments, work))
    advance_delayed_scale(work, arguments.amax_bits[work.tensor]);
}

template <Codec kMaster>
cudaError_t launch_patches(const CastArguments& arguments, cudaStream_t stream) {
  const cudaError_t status = launch(&measure_patch_kernel<kMaster>, arguments.unmeasured_patches,
                                    kPatchThreads, stream, arguments);
  if (status != cudaSuccess) return status;
  return launch(&cast_patch_kernel<kMaster>, arguments.patch_count, kPatchThreads, stream,
                arguments);
}

}  // namespace

cudaError_t launch_casts(const CastArguments& arguments, cudaStream_t stream) {
  const cudaError_t status = arguments.master_codec == Codec::fp32
                                 ? launch_patches<Codec::fp32>(arguments, stream)
                                 : launch_patches<Codec::scaled_fp16>(arguments, stream);
  if (status != cudaSuccess) return status;
  return launch(&advance_scales_kernel, arguments.any_delayed ? arguments.cast_count : 0, 1, stream,
                arguments);
}

}  // namespace optbench::kernels::cuda
