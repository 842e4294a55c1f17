// The step for any formats: a tile is decoded into L1, updated and encoded, each by a loop that
// knows one codec. Highway includes this once per target.
#if defined(OPTBENCH_KERNELS_CPU_TILES_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef OPTBENCH_KERNELS_CPU_TILES_INL_H
#undef OPTBENCH_KERNELS_CPU_TILES_INL_H
#else
#define OPTBENCH_KERNELS_CPU_TILES_INL_H
#endif

#include <hwy/highway.h>

#include "kernels/cpu/arrays-inl.h"
#include "kernels/cpu/rule-inl.h"
#include "kernels/cpu/window.h"
#include "kernels/scales.h"

HWY_BEFORE_NAMESPACE();
namespace optbench::kernels::cpu::HWY_NAMESPACE {

struct Tile {
  Constants constants;
  int64_t start;  // in the window
  int64_t length;
  int64_t span;  // elements that share a scale
  const void* grad;
  // An fp32 array is used where it lies, unless the tile is only measured.
  float* state[kStateCount];
  HWY_ALIGN float buffer[kStateCount + 1][kTileLength];
  HWY_ALIGN uint16_t drawn[kTileLength];
};

// Where the weight is read from, and a stochastic rounding of it goes.
HWY_INLINE Codec codec_of(const Formats& f, int state) {
  return state == kWeight && f.master == Codec::none ? f.param : state_codec(f, state);
}

HWY_INLINE void* codes_of(const Window& w, int state, int64_t at) {
  void* codes =
      state == kWeight && w.formats.master == Codec::none ? w.param : w.state[state].codes;
  return static_cast<std::byte*>(codes) + at * code_bytes(codec_of(w.formats, state));
}

HWY_INLINE void decode_state(const Window& w, const TensorMaxima& maxima, int state, bool in_place,
                             Tile& tile) {
  const Codec codec = codec_of(w.formats, state);
  void* codes = codes_of(w, state, tile.start);
  float* values = tile.state[state] = tile.buffer[state];
  if (codec == Codec::none) return;
  if (codec == Codec::fp32 && in_place) {
    tile.state[state] = static_cast<float*>(codes);
  } else if (is_split(codec)) {
    const uint16_t* params = static_cast<const uint16_t*>(w.param) + tile.start;
    for (int64_t at = 0, end = tile.length; at < end; at += pair_lanes())
      store_nearest_canonical(Codec::fp32, load_split(codec, params, codes, at), values, at);
  } else if (is_scaled(codec)) {
    const float* scales = w.formats.scaling == Scaling::block
                              ? w.state[state].scales + (tile.start >> w.block_shift)
                              : &maxima.old_scale[state];
    widen_spans(codec, codes, tile.length, scales, tile.span, values);
  } else {
    widen_spans(codec, codes, tile.length, nullptr, tile.length, values);
  }
}

HWY_INLINE void open_tile(const Window& w, int64_t start, Tile& tile) {
  tile.start = start;
  tile.length = lesser(kTileLength, w.length - start);
  tile.span = w.formats.scaling == Scaling::block ? int64_t{1} << w.block_shift : tile.length;
  tile.grad = static_cast<const std::byte*>(w.grad) + start * code_bytes(w.formats.grad);
}

// Applies the rule to a tile that has been decoded.
using TileStep = void (*)(const Window&, Tile&);

// kGrad is how tile.grad is stored. Without kMoves, the weight is neither read nor changed; with
// kCasts, it is also written to a bf16 parameter.
template <Rule kRule, int kMoments, bool kMoves, Codec kGrad = Codec::fp32, bool kCasts = false>
HWY_INLINE void advance_as(const Window& w, Tile& tile) {
  const Constants& c = tile.constants;
  const void* grad = tile.grad;
  uint16_t* const param = kCasts ? static_cast<uint16_t*>(w.param) + tile.start : nullptr;
  const bool streams = w.streams_param;
  float* const weight = tile.state[kWeight];
  float* moments[kMostMoments];
  for (int k = 0; k < kMoments; ++k) moments[k] = tile.state[kFirstMoment + k];
  const auto start = [&](int64_t at) OPTBENCH_LAMBDA {
    Pair g = load(kGrad, grad, at);
    if (c.scales) g = c.grad_scale * g;
    if (kMoves && HWY_UNLIKELY(c.coupled)) g = g + c.l2 * load(Codec::fp32, weight, at);
    Pair m[kMostMoments];
    for (int k = 0; k < kMoments; ++k) m[k] = load(Codec::fp32, moments[k], at);
    const Quotient quotient = Kernel<kRule>::template advance<kMoments>(c, g, m);
    for (int k = 0; k < kMoments; ++k) store_nearest_canonical(Codec::fp32, m[k], moments[k], at);
    return quotient;
  };
  run_in_stages<kRule>(c, tile.length, start, [&](int64_t at, Pair direction) OPTBENCH_LAMBDA {
    if (!kMoves) return;
    const Pair p = Kernel<kRule>::descend(c, load(Codec::fp32, weight, at), direction);
    store_nearest_canonical(Codec::fp32, p, weight, at);
    if (kCasts) store_nearest(Codec::bf16, p, param, at, streams);
  });
}

template <Rule kRule, int kMoments, bool kMoves>
HWY_NOINLINE void advance(const Window& w, Tile& tile) {
  const Codec grad = w.formats.grad;
  if (grad != Codec::fp32) {
    widen_spans(grad, tile.grad, tile.length, nullptr, tile.length, tile.buffer[kStateCount]);
    tile.grad = tile.buffer[kStateCount];
  }
  advance_as<kRule, kMoments, kMoves>(w, tile);
}

// The usual conversions go into the rule's own loop, where Adam has time for them while it waits
// for the divider.
template <Rule kRule, int kMoments>
HWY_NOINLINE void advance_and_cast(const Window& w, Tile& tile) {
  const Formats& f = w.formats;
  const bool casts = is_whole_master(f.master) && f.param != Codec::none;
  if (casts && f.param == Codec::bf16 && f.grad == Codec::bf16)
    return advance_as<kRule, kMoments, true, Codec::bf16, true>(w, tile);
  if (casts && f.param == Codec::bf16 && f.grad == Codec::fp32)
    return advance_as<kRule, kMoments, true, Codec::fp32, true>(w, tile);
  advance<kRule, kMoments, true>(w, tile);
  if (!casts) return;
  narrow_spans(f.param, tile.state[kWeight], tile.length, nullptr, tile.length, nullptr,
               static_cast<std::byte*>(w.param) + tile.start * code_bytes(f.param));
}

// Of the finite ones. Others are rare, so they are looked for only once one has shown.
HWY_INLINE uint32_t largest_finite(const float* values, int64_t count) {
  Words amax = words(0);
  for (int64_t at = 0; at < count; at += pair_lanes()) {
    const Pair x = load(Codec::fp32, values, at);
    amax = hn::Max(amax, hn::Max(magnitude_bits(x.low), magnitude_bits(x.high)));
  }
  if (const uint32_t bits = largest(amax); HWY_LIKELY(bits < kInfinityBits)) return bits;
  amax = words(0);
  for (int64_t at = 0; at < count; at += lanes())
    amax = hn::Max(amax, finite_magnitudes(hn::Load(FloatTag(), values + at)));
  return largest(amax);
}

inline HWY_NOINLINE void draw_for_tile(const Window& w, int state, Tile& tile) {
  for (int64_t at = 0; at < tile.length; ++at)
    tile.drawn[at] =
        static_cast<uint16_t>(draw(w.key[state], locate(w.logical, tile.start + at).index));
}

HWY_INLINE void encode_state(const Window& w, const TensorMaxima& maxima, int state, Tile& tile) {
  const Codec codec = codec_of(w.formats, state);
  if (codec == Codec::none || codec == Codec::fp32) return;
  const float* values = tile.state[state];
  void* codes = codes_of(w, state, tile.start);
  if (is_split(codec)) {
    uint16_t* params = static_cast<uint16_t*>(w.param) + tile.start;
    for (int64_t at = 0, end = tile.length; at < end; at += pair_lanes())
      store_split(codec, with_one_nan(load(Codec::fp32, values, at)), params, codes, at);
    return;
  }
  float factors[kTileLength / kSmallestBlock];
  if (is_scaled(codec) && w.formats.scaling == Scaling::block) {
    float* scales = w.state[state].scales + (tile.start >> w.block_shift);
    const int64_t blocks = tile.length >> w.block_shift;
    uint32_t amax_bits[kTileLength / kSmallestBlock];
    for (int64_t block = 0; block < blocks; ++block)
      amax_bits[block] = largest_finite(values + block * tile.span, tile.span);
    for (int64_t block = 0; block < blocks; ++block) {
      const Scale scale = scale_for(codec, amax_bits[block]);
      factors[block] = scale.encode;
      scales[block] = scale.decode;
    }
  } else if (is_scaled(codec)) {
    factors[0] = scale_for(codec, maxima.amax_bits[state]).encode;
  }
  const bool is_stochastic = w.formats.stochastic && !is_codebook(codec);
  if (is_stochastic) draw_for_tile(w, state, tile);
  narrow_spans(codec, values, tile.length, is_scaled(codec) ? factors : nullptr, tile.span,
               is_stochastic ? tile.drawn : nullptr, codes);
}

inline HWY_NOINLINE void update_by_tiles(const Window& w, const TensorMaxima& maxima,
                                         TileStep step) {
  Tile tile;
  spread(w.coefficients, w.grad_scale, tile.constants);
  for (int64_t start = 0; start < w.length; start += kTileLength) {
    open_tile(w, start, tile);
    for (int state = 0; state < kStateCount; ++state) decode_state(w, maxima, state, true, tile);
    step(w, tile);
    for (int state = 0; state < kStateCount; ++state) encode_state(w, maxima, state, tile);
  }
}

inline HWY_NOINLINE void measure_by_tiles(const Window& w, TensorMaxima& maxima, bool needs_weight,
                                          TileStep step) {
  Tile tile;
  spread(w.coefficients, w.grad_scale, tile.constants);
  tile.state[kWeight] = nullptr;
  for (int64_t start = 0; start < w.length; start += kTileLength) {
    open_tile(w, start, tile);
    for (int state = needs_weight ? kWeight : kFirstMoment; state < kStateCount; ++state)
      decode_state(w, maxima, state, false, tile);
    step(w, tile);
    for (int state = 0; state < kStateCount; ++state) {
      if (!is_scaled(state_codec(w.formats, state))) continue;
      maxima.amax_bits[state] =
          greater(maxima.amax_bits[state], largest_finite(tile.state[state], tile.length));
    }
  }
}

}  // namespace optbench::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
