// The fused Adam step over a range of one tensor. Highway includes this once per target.
#if defined(OPTBENCH_KERNELS_CPU_UPDATE_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef OPTBENCH_KERNELS_CPU_UPDATE_INL_H
#undef OPTBENCH_KERNELS_CPU_UPDATE_INL_H
#else
#define OPTBENCH_KERNELS_CPU_UPDATE_INL_H
#endif

#include <hwy/highway.h>

#include <utility>

#include "kernels/cpu/codecs-inl.h"
#include "kernels/cpu/kernel_set.h"
#include "kernels/cpu/window.h"
#include "kernels/scales.h"

HWY_BEFORE_NAMESPACE();
namespace optbench::kernels::cpu::HWY_NAMESPACE {

using StateScales = Scale[kStateCount];

HWY_INLINE Floats load_state(const Window& w, Codec codec, int state, const StateScales& scales,
                             int64_t at) {
  const Floats value = load(codec, w.state[state].codes, at);
  return is_scaled(codec) ? hn::Mul(value, floats(scales[state].decode)) : value;
}

// The new weight and moments, unrounded: kernels/adam.h on vectors.
HWY_INLINE void advance(const Window& w, const Formats& f, const StateScales& scales, int64_t at,
                        Floats& p, Floats& m, Floats& v) {
  if (f.master == Codec::none) {
    p = load(f.param, w.param, at);
  } else if (f.master == Codec::remainder) {
    p = load_split(w.param, w.state[kWeight].codes, at);
  } else {
    p = load_state(w, f.master, kWeight, scales, at);
  }
  m = load_state(w, f.exp_avg, kExpAvg, scales, at);
  v = load_state(w, f.exp_avg_sq, kExpAvgSq, scales, at);

  const AdamCoefficients& c = w.coefficients;
  Floats g = hn::Mul(load(f.grad, w.grad, at), floats(w.grad_scale));
  if (c.coupled) g = hn::Add(g, hn::Mul(floats(c.l2), p));
  m = hn::Add(hn::Mul(floats(c.beta1), m), hn::Mul(floats(c.one_minus_beta1), g));
  v = hn::Add(hn::Mul(floats(c.beta2), v), hn::Mul(floats(c.one_minus_beta2), hn::Mul(g, g)));
  const Floats d = hn::Add(hn::Mul(hn::Sqrt(v), floats(c.root_correction)), floats(c.eps));
  p = hn::Sub(p, hn::Add(hn::Mul(floats(c.step_size), hn::Div(m, d)), hn::Mul(floats(c.decay), p)));
}

HWY_INLINE void store_state(const Window& w, const Formats& f, Codec codec, int state, void* codes,
                            const StateScales& scales, Floats value, int64_t at) {
  if (is_scaled(codec)) value = hn::Mul(value, floats(scales[state].encode));
  if (f.stochastic && codec != Codec::fp32) {
    store_stochastic(codec, value, draws(counter_at(w.key[state], w.first + at)), codes, at);
  } else {
    store_nearest(codec, value, codes, at);
  }
}

HWY_INLINE void store_weight(const Window& w, const Formats& f, const StateScales& scales, Floats p,
                             int64_t at) {
  if (f.master == Codec::none) {
    store_state(w, f, f.param, kWeight, w.param, scales, p, at);
  } else if (f.master == Codec::remainder) {
    store_split(p, w.param, w.state[kWeight].codes, at);
  } else {
    store_state(w, f, f.master, kWeight, w.state[kWeight].codes, scales, p, at);
    store_nearest(f.param, p, w.param, at);
  }
}

HWY_INLINE void store_moments(const Window& w, const Formats& f, const StateScales& scales,
                              Floats m, Floats v, int64_t at) {
  store_state(w, f, f.exp_avg, kExpAvg, w.state[kExpAvg].codes, scales, m, at);
  store_state(w, f, f.exp_avg_sq, kExpAvgSq, w.state[kExpAvgSq].codes, scales, v, at);
}

HWY_INLINE uint32_t largest(Words magnitudes) {
  return hn::GetLane(hn::MaxOfLanes(WordTag(), magnitudes));
}

// Unscaled formats, and per-tensor scales once they are known.
HWY_INLINE void update_directly(const Window& w, const Formats& f, const TensorMaxima& maxima) {
  StateScales scales;
  for (int state = 0; f.scaling == Scaling::tensor && state < kStateCount; ++state) {
    scales[state] = {scale_for(state_codec(f, state), maxima.amax_bits[state]).encode,
                     maxima.old_scale[state]};
  }
  for (int64_t at = 0; at < w.length; at += lanes()) {
    Floats p;
    Floats m;
    Floats v;
    advance(w, f, scales, at, p, m, v);
    store_weight(w, f, scales, p, at);
    store_moments(w, f, scales, m, v, at);
  }
}

// New values wait here, in L1, for their block's scale. A tile holds several blocks so that one
// block's chain of reduction and divisions overlaps the next block's arithmetic.
struct Tile {
  static constexpr int64_t kLength = int64_t{2} * kLargestBlock;
  HWY_ALIGN float value[kStateCount][kLength];
  StateScales scales[kLength / kSmallestBlock];
};

HWY_INLINE void rescale(const Window& w, Codec codec, int state, Words magnitudes, int64_t block,
                        StateScales& scales) {
  if (!is_scaled(codec)) return;
  scales[state] = scale_for(codec, largest(magnitudes));
  w.state[state].scales[block] = scales[state].decode;
}

HWY_INLINE void advance_block(const Window& w, const Formats& f, int64_t block, int64_t tile_start,
                              Tile& tile, StateScales& scales) {
  if (is_scaled(f.master)) scales[kWeight].decode = w.state[kWeight].scales[block];
  if (is_scaled(f.exp_avg)) scales[kExpAvg].decode = w.state[kExpAvg].scales[block];
  if (is_scaled(f.exp_avg_sq)) scales[kExpAvgSq].decode = w.state[kExpAvgSq].scales[block];
  Words p_max = words(0);
  Words m_max = words(0);
  Words v_max = words(0);
  for (int64_t at = block * w.block; at < (block + 1) * w.block; at += lanes()) {
    Floats p;
    Floats m;
    Floats v;
    advance(w, f, scales, at, p, m, v);
    if (is_scaled(f.master)) {
      p_max = hn::Max(p_max, finite_magnitudes(p));
      hn::Store(p, FloatTag(), tile.value[kWeight] + (at - tile_start));
    } else {
      store_weight(w, f, scales, p, at);
    }
    m_max = hn::Max(m_max, finite_magnitudes(m));
    v_max = hn::Max(v_max, finite_magnitudes(v));
    hn::Store(m, FloatTag(), tile.value[kExpAvg] + (at - tile_start));
    hn::Store(v, FloatTag(), tile.value[kExpAvgSq] + (at - tile_start));
  }
  rescale(w, f.master, kWeight, p_max, block, scales);
  rescale(w, f.exp_avg, kExpAvg, m_max, block, scales);
  rescale(w, f.exp_avg_sq, kExpAvgSq, v_max, block, scales);
}

HWY_INLINE void update_by_blocks(const Window& w, const Formats& f) {
  Tile tile;
  const int64_t blocks = w.length / w.block;
  const int64_t blocks_per_tile = Tile::kLength / w.block;
  for (int64_t first = 0; first < blocks; first += blocks_per_tile) {
    const int64_t count = lesser(blocks_per_tile, blocks - first);
    const int64_t start = first * w.block;
    for (int64_t b = 0; b < count; ++b) advance_block(w, f, first + b, start, tile, tile.scales[b]);
    for (int64_t b = 0; b < count; ++b) {
      for (int64_t i = b * w.block; i < (b + 1) * w.block; i += lanes()) {
        if (is_scaled(f.master)) {
          store_weight(w, f, tile.scales[b], hn::Load(FloatTag(), tile.value[kWeight] + i),
                       start + i);
        }
        store_moments(w, f, tile.scales[b], hn::Load(FloatTag(), tile.value[kExpAvg] + i),
                      hn::Load(FloatTag(), tile.value[kExpAvgSq] + i), start + i);
      }
    }
  }
}

template <int kVariant>
HWY_NOINLINE void update_window(const Window& window, const TensorMaxima& maxima) {
  // A copy that no store can alias, so that its fields stay in registers.
  const Window w = window;
  const Formats f = formats_of_variant<kVariant>(w.formats);
  if (f.scaling == Scaling::block) {
    update_by_blocks(w, f);
  } else {
    update_directly(w, f, maxima);
  }
}

inline HWY_NOINLINE void measure_window(const Window& window, TensorMaxima& maxima) {
  const Window w = window;
  StateScales scales;
  for (int state = 0; state < kStateCount; ++state) scales[state].decode = maxima.old_scale[state];
  Words p_max = words(maxima.amax_bits[kWeight]);
  Words m_max = words(maxima.amax_bits[kExpAvg]);
  Words v_max = words(maxima.amax_bits[kExpAvgSq]);
  for (int64_t at = 0; at < w.length; at += lanes()) {
    Floats p;
    Floats m;
    Floats v;
    advance(w, w.formats, scales, at, p, m, v);
    p_max = hn::Max(p_max, finite_magnitudes(p));
    m_max = hn::Max(m_max, finite_magnitudes(m));
    v_max = hn::Max(v_max, finite_magnitudes(v));
  }
  maxima.amax_bits[kWeight] = largest(p_max);
  maxima.amax_bits[kExpAvg] = largest(m_max);
  maxima.amax_bits[kExpAvgSq] = largest(v_max);
}

template <int... kVariants>
auto update_kernel(int variant, std::integer_sequence<int, kVariants...> /*all*/) {
  static constexpr void (*kKernels[])(const Window&,
                                      const TensorMaxima&) = {&update_window<kVariants>...};
  return kKernels[variant];
}

inline void update(const UpdateRange& range, const TensorMaxima& maxima) {
  const auto kernel = update_kernel(variant_of(range.tensor->formats),
                                    std::make_integer_sequence<int, kHotCount + 1>());
  const Window body = whole_units(range, kMaxLanes);
  kernel(body, maxima);
  if (body.length < range.end - range.begin) {
    PaddedTail tail(range, body, kMaxLanes);
    kernel(tail.window(), maxima);
    tail.write_back();
  }
}

inline void measure(const UpdateRange& range, TensorMaxima& maxima) {
  const Window body = whole_units(range, kMaxLanes);
  measure_window(body, maxima);
  if (body.length < range.end - range.begin) {
    measure_window(PaddedTail(range, body, kMaxLanes).window(), maxima);
  }
}

}  // namespace optbench::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
