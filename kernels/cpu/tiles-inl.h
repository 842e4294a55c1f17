// The step for any formats: a tile is decoded into L1, updated and encoded, each by a loop that
// knows its codecs. Highway includes this once per target.
#if defined(OPTBENCH_KERNELS_CPU_TILES_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef OPTBENCH_KERNELS_CPU_TILES_INL_H
#undef OPTBENCH_KERNELS_CPU_TILES_INL_H
#else
#define OPTBENCH_KERNELS_CPU_TILES_INL_H
#endif

#include <hwy/highway.h>

#include "kernels/cpu/draws-inl.h"
#include "kernels/cpu/tile_step-inl.h"
#include "kernels/scales.h"

HWY_BEFORE_NAMESPACE();
namespace optbench::kernels::cpu::HWY_NAMESPACE {

// Where the weight is read from, and a stochastic rounding of it goes.
HWY_INLINE Codec codec_of(const Formats& f, int state) {
  return state == kWeight && f.master == Codec::none ? f.param : state_codec(f, state);
}

HWY_INLINE void* codes_of(const Window& w, int state, int64_t at) {
  void* codes =
      state == kWeight && w.formats.master == Codec::none ? w.param : w.state[state].codes;
  return static_cast<std::byte*>(codes) + at * code_bytes(codec_of(w.formats, state));
}

// The old scales of the tile that begins at `start`, or null if the state has none.
HWY_INLINE const float* scales_of(const Window& w, const TensorMaxima& maxima, int state,
                                  int64_t start) {
  if (!is_scaled(codec_of(w.formats, state))) return nullptr;
  return w.formats.scaling == Scaling::block ? w.state[state].scales + (start >> w.block_shift)
                                             : &maxima.old_scale[state];
}

HWY_INLINE void decode_state(const Window& w, const TensorMaxima& maxima, int state, int64_t start,
                             bool in_place, Tile& tile) {
  const Codec codec = codec_of(w.formats, state);
  void* codes = codes_of(w, state, start);
  float* values = tile.state[state] = tile.buffer[state];
  if (codec == Codec::fp32 && in_place) {
    tile.state[state] = static_cast<float*>(codes);
  } else if (is_split(codec)) {
    const uint16_t* params = static_cast<const uint16_t*>(w.param) + start;
    for (int64_t at = 0, end = tile.length; at < end; at += pair_lanes())
      store_nearest_canonical(Codec::fp32, load_split(codec, params, codes, at), values, at);
  } else {
    widen_spans(codec, codes, tile.length, scales_of(w, maxima, state, start), tile.span, values);
  }
}

// How much of a moment's decoding could be left to the rule's loop.
HWY_INLINE Reads latest_form(Codec codec, const float* scales, const Tile& tile) {
  if (is_codebook(codec)) return Reads::codebook;
  const bool fits_fp16 =
      codec == Codec::scaled_fp16 ||
      (codec == Codec::scaled_fp8 && have_headroom(scales, tile.length, tile.span));
  return fits_fp16 ? Reads::scaled_fp16 : Reads::fp32;
}

// Brings the moments to a form that one of `steps` reads, and returns that form.
HWY_INLINE Reads open_moments(const Window& w, const TensorMaxima& maxima, int64_t start,
                              bool in_place, const TileSteps& steps, Tile& tile) {
  const int count = moment_count(w.formats);
  Reads reads = Reads::fp32;
  for (int k = 0; k < count; ++k) {
    const Reads own =
        latest_form(w.formats.moment[k], scales_of(w, maxima, kFirstMoment + k, start), tile);
    reads = (k == 0 || own == reads) && steps[own] != nullptr ? own : Reads::fp32;
  }
  for (int k = 0, state = kFirstMoment; k < count; ++k, ++state) {
    if (reads == Reads::fp32) {
      decode_state(w, maxima, state, start, in_place, tile);
      tile.moment[k] = tile.state[state];
      continue;
    }
    tile.state[state] = tile.buffer[state];
    tile.moment[k] = codes_of(w, state, start);
    const bool is_fp8 = w.formats.moment[k] == Codec::scaled_fp8;
    if (is_fp8) {
      fp8_to_fp16(tile.moment[k], tile.length, tile.halves[k]);
      tile.moment[k] = tile.halves[k];
    }
    const float* scales = scales_of(w, maxima, state, start);
    for (int64_t at = 0, span = 0; at < tile.length; at += tile.span, ++span)
      tile.scales[k][span] = scales[span] * (is_fp8 ? kFp8OverFp16 : 1);
  }
  return reads;
}

HWY_INLINE void open_tile(const Window& w, int64_t start, bool reads_weight, Tile& tile) {
  const Formats& f = w.formats;
  tile.length = lesser(kTileLength, w.length - start);
  tile.span = f.scaling == Scaling::block ? int64_t{1} << w.block_shift : tile.length;
  tile.grad = static_cast<const std::byte*>(w.grad) + start * code_bytes(f.grad);
  tile.grad_is_bf16 = f.grad == Codec::bf16;
  tile.next.set(0, f.grad, tile.grad);
  for (int state = 0; state < kStateCount; ++state)
    tile.next.set(1 + state, codec_of(f, state), codes_of(w, state, start));
  if (!reads_weight) tile.next.set(1 + kWeight, Codec::none, tile.grad);
  if (f.grad != Codec::fp16) return;
  widen_spans(f.grad, tile.grad, tile.length, nullptr, tile.length, tile.buffer[kStateCount]);
  tile.grad = tile.buffer[kStateCount];
}

// The bits of the largest magnitude among a span of a state's new values, NaNs included.
HWY_INLINE uint32_t largest_of_span(const Tile& tile, int state, int64_t span) {
  if (state != kWeight) return largest(hn::Load(WordTag(), tile.peaks[state - kFirstMoment][span]));
  const float* values = tile.state[state] + span * tile.span;
  Words amax = words(0);
  for (int64_t at = 0; at < tile.span; at += pair_lanes())
    amax = raised(amax, load(Codec::fp32, values, at));
  return largest(amax);
}

// The same for the finite values alone. It costs more, so it is for a span that has shown another.
inline HWY_NOINLINE uint32_t largest_finite(const Tile& tile, int state, int64_t span) {
  const float* values = tile.state[state] + span * tile.span;
  Words amax = words(0);
  for (int64_t at = 0; at < tile.span; at += lanes())
    amax = hn::Max(amax, finite_magnitudes(hn::Load(FloatTag(), values + at)));
  return largest(amax);
}

// Lane i of the result is the largest lane of peaks[i], for the first kCount vectors.
template <int kCount>
HWY_INLINE Words largest_of_each(const uint32_t (*peaks)[kMaxLanes]) {
#if HWY_TARGET != HWY_SCALAR
  if constexpr (kCount > 1) {
    const Words first = largest_of_each<kCount / 2>(peaks);
    const Words second = largest_of_each<kCount / 2>(peaks + kCount / 2);
    return hn::Max(hn::ConcatEven(WordTag(), second, first),
                   hn::ConcatOdd(WordTag(), second, first));
  }
#endif
  return hn::Load(WordTag(), *peaks);
}

// With its codec known, the compiler vectorises the divisions.
template <Codec kCodec>
HWY_NOINLINE void scale_blocks(const uint32_t* HWY_RESTRICT amax_bits, int64_t blocks,
                               float* HWY_RESTRICT scales, float* HWY_RESTRICT factors) {
  for (int64_t block = 0; block < blocks; ++block) {
    const Scale scale = scale_for(kCodec, amax_bits[block]);
    factors[block] = scale.encode;
    scales[block] = scale.decode;
  }
}

// Gives tile.factors the scales to encode a state with, and stores any block's new scale.
HWY_INLINE void rescale(const Window& w, const TensorMaxima& maxima, int state, int64_t start,
                        Tile& tile) {
  const Codec codec = codec_of(w.formats, state);
  tile.fits[state] = false;
  if (!is_scaled(codec)) return;
  if (w.formats.scaling == Scaling::tensor) {
    tile.factors[state][0] = scale_for(codec, maxima.amax_bits[state]).encode;
    return;
  }
  const int64_t blocks = tile.length >> w.block_shift;
  HWY_ALIGN uint32_t amax_bits[kMostSpans];
  int64_t block = 0;
  for (; state != kWeight && block + lanes() <= blocks; block += lanes()) {
    const Words amax =
        largest_of_each<hn::MaxLanes(WordTag())>(tile.peaks[state - kFirstMoment] + block);
    if (!hn::AllTrue(WordTag(), below(amax, words(kInfinityBits)))) break;
    hn::Store(amax, WordTag(), amax_bits + block);
  }
  tile.fits[state] = true;
  for (; block < blocks; ++block) {
    amax_bits[block] = largest_of_span(tile, state, block);
    if (HWY_LIKELY(amax_bits[block] < kInfinityBits)) continue;
    amax_bits[block] = largest_finite(tile, state, block);
    tile.fits[state] = false;
  }
  const auto scale = is_codebook(codec)           ? scale_blocks<Codec::signed_codebook>
                     : codec == Codec::scaled_fp8 ? scale_blocks<Codec::scaled_fp8>
                                                  : scale_blocks<Codec::scaled_fp16>;
  scale(amax_bits, blocks, w.state[state].scales + (start >> w.block_shift), tile.factors[state]);
}

HWY_INLINE void encode_state(const Window& w, int state, int64_t start, Tile& tile) {
  const Codec codec = codec_of(w.formats, state);
  if (codec == Codec::none || codec == Codec::fp32) return;
  const float* values = tile.state[state];
  void* codes = codes_of(w, state, start);
  if (is_split(codec)) {
    uint16_t* params = static_cast<uint16_t*>(w.param) + start;
    for (int64_t at = 0, end = tile.length; at < end; at += pair_lanes())
      store_split(codec, tamed(load(Codec::fp32, values, at)), params, codes, at);
    return;
  }
  const bool is_stochastic = w.formats.stochastic && !is_codebook(codec);
  if (codec == Codec::scaled_fp8 && !is_stochastic && tile.fits[state] &&
      narrow_to_fp8<true>(values, tile.length, tile.factors[state], tile.span, codes))
    return;
  if (is_stochastic) draw_for_elements(w.key[state], w.logical, start, tile.length, tile.drawn);
  narrow_spans(codec, values, tile.length, is_scaled(codec) ? tile.factors[state] : nullptr,
               tile.span, is_stochastic ? tile.drawn : nullptr, codes);
}

inline HWY_NOINLINE void update_by_tiles(const Window& w, const TensorMaxima& maxima,
                                         const TileSteps& steps) {
  const Formats& f = w.formats;
  const bool casts = is_whole_master(f.master) && f.param != Codec::none;
  Tile tile;
  spread(w.coefficients, w.grad_scale, tile.constants);
  tile.measures = f.scaling == Scaling::block;
  for (int64_t start = 0; start < w.length; start += kTileLength) {
    open_tile(w, start, true, tile);
    void* param = static_cast<std::byte*>(w.param) + start * code_bytes(f.param);
    tile.bf16_param = casts && f.param == Codec::bf16 ? static_cast<uint16_t*>(param) : nullptr;
    decode_state(w, maxima, kWeight, start, true, tile);
    steps[open_moments(w, maxima, start, true, steps, tile)](w, tile);
    if (casts && tile.bf16_param == nullptr)
      narrow_spans(f.param, tile.state[kWeight], tile.length, nullptr, tile.length, nullptr, param);
    for (int state = 0; state < kStateCount; ++state) rescale(w, maxima, state, start, tile);
    for (int state = 0; state < kStateCount; ++state) encode_state(w, state, start, tile);
  }
}

inline HWY_NOINLINE void measure_by_tiles(const Window& w, TensorMaxima& maxima, bool needs_weight,
                                          const TileSteps& steps) {
  Tile tile;
  spread(w.coefficients, w.grad_scale, tile.constants);
  tile.measures = true;
  tile.bf16_param = nullptr;
  tile.state[kWeight] = nullptr;
  for (int64_t start = 0; start < w.length; start += kTileLength) {
    open_tile(w, start, needs_weight, tile);
    if (needs_weight) decode_state(w, maxima, kWeight, start, false, tile);
    steps[open_moments(w, maxima, start, false, steps, tile)](w, tile);
    for (int state = 0; state < kStateCount; ++state) {
      if (!is_scaled(state_codec(w.formats, state))) continue;
      uint32_t bits = largest_of_span(tile, state, 0);
      if (HWY_UNLIKELY(bits >= kInfinityBits)) bits = largest_finite(tile, state, 0);
      maxima.amax_bits[state] = greater(maxima.amax_bits[state], bits);
    }
  }
}

}  // namespace optbench::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
