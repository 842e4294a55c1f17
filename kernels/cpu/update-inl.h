// The fused step over a range of one tensor. Highway includes this once per target.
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

// A lambda inherits neither the target of the function around it nor its need to be inlined.
#undef OPTBENCH_LAMBDA
#define OPTBENCH_LAMBDA HWY_ATTR __attribute__((always_inline))

HWY_BEFORE_NAMESPACE();
namespace optbench::kernels::cpu::HWY_NAMESPACE {

using StateScales = Scale[kStateCount];

HWY_INLINE Floats load_state(const Window& w, Codec codec, int state, const StateScales& scales,
                             int64_t at) {
  const Floats value = load(codec, w.state[state].codes, at);
  return is_scaled(codec) ? hn::Mul(value, floats(scales[state].decode)) : value;
}

// One vector of each state.
struct Values {
  Floats p;
  Floats m;
  Floats v;
  Floats v_max;
};

// Calls visit(state, codec, value) for each moment that the formats have. Not a loop, so that the
// values stay in registers.
template <class Visit>
HWY_INLINE void for_each_moment(const Formats& f, Values& x, Visit visit) {
  if (f.exp_avg != Codec::none) visit(kExpAvg, f.exp_avg, x.m);
  if (is_adam(f)) visit(kExpAvgSq, f.exp_avg_sq, x.v);
  if (f.amsgrad) visit(kMaxExpAvgSq, f.exp_avg_sq, x.v_max);
}

// These two are kernels/update_rule.h on vectors.
HWY_INLINE void apply_sgd(const Formats& f, const Coefficients& c, Floats g, Values& x) {
  if (f.exp_avg != Codec::none) {
    x.m = c.step == 1 ? g : hn::Add(hn::Mul(floats(c.old_m), x.m), hn::Mul(floats(c.new_m), g));
    g = c.nesterov ? hn::Add(g, hn::Mul(floats(c.old_m), x.m)) : x.m;
  }
  x.p = hn::Sub(x.p, hn::Mul(floats(c.step_size), g));
}

HWY_INLINE void apply_adam(const Formats& f, const Coefficients& c, Floats g, Values& x) {
  x.m = hn::Add(hn::Mul(floats(c.old_m), x.m), hn::Mul(floats(c.new_m), g));
  x.v = hn::Add(hn::Mul(floats(c.old_v), x.v), hn::Mul(floats(c.new_v), hn::Mul(g, g)));
  if (f.amsgrad)
    x.v_max = hn::IfThenElse(hn::Or(hn::Gt(x.v, x.v_max), hn::IsNaN(x.v)), x.v, x.v_max);
  const Floats root = hn::Sqrt(f.amsgrad ? x.v_max : x.v);
  const Floats d = hn::Add(hn::Mul(root, floats(c.root_correction)), floats(c.eps));
  x.p = hn::Sub(
      x.p, hn::Add(hn::Mul(floats(c.step_size), hn::Div(x.m, d)), hn::Mul(floats(c.decay), x.p)));
}

// The new weight and moments, unrounded.
HWY_INLINE Values advance(const Window& w, const Formats& f, const StateScales& scales,
                          int64_t at) {
  Values x{};
  if (f.master == Codec::none) {
    x.p = load(f.param, w.param, at);
  } else if (f.master == Codec::remainder) {
    x.p = load_split(w.param, w.state[kWeight].codes, at);
  } else {
    x.p = load_state(w, f.master, kWeight, scales, at);
  }
  for_each_moment(f, x, [&](int state, Codec codec, Floats& value) OPTBENCH_LAMBDA {
    value = load_state(w, codec, state, scales, at);
  });
  const Coefficients& c = w.coefficients;
  Floats g = hn::Mul(load(f.grad, w.grad, at), floats(w.grad_scale));
  if (c.coupled) g = hn::Add(g, hn::Mul(floats(c.l2), x.p));
  if (is_adam(f)) {
    apply_adam(f, c, g, x);
  } else {
    apply_sgd(f, c, g, x);
  }
  return x;
}

// For a vector that straddles two runs of a shard, or a multiple of 2^32.
inline HWY_NOINLINE void draw_one_by_one(uint64_t key, IndexMap map, int64_t at, uint32_t* bits) {
  for (int64_t lane = 0; lane < lanes(); ++lane)
    bits[lane] = draw(counter_at(key, locate(map, at + lane).index), 0);
}

HWY_INLINE Words draws_at(const Window& w, int state, int64_t at) {
  const LogicalIndex place = locate(w.logical, at);
  if (place.contiguous >= lanes() && place.index >> 32 == (place.index + lanes() - 1) >> 32)
    return draws(counter_at(w.key[state], place.index));
  HWY_ALIGN uint32_t bits[kMaxLanes];
  draw_one_by_one(w.key[state], w.logical, at, bits);
  return hn::Load(WordTag(), bits);
}

HWY_INLINE void store_state(const Window& w, const Formats& f, Codec codec, int state, void* codes,
                            const StateScales& scales, Floats value, int64_t at) {
  if (is_scaled(codec)) value = hn::Mul(value, floats(scales[state].encode));
  if (f.stochastic && codec != Codec::fp32) {
    store_stochastic(codec, value, draws_at(w, state, at), codes, at);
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
    if (f.param != Codec::none) store_nearest(f.param, p, w.param, at);
  }
}

// Unscaled formats, and per-tensor scales once they are known.
HWY_INLINE void update_directly(const Window& w, const Formats& f, const TensorMaxima& maxima) {
  StateScales scales;
  for (int state = 0; f.scaling == Scaling::tensor && state < kStateCount; ++state) {
    scales[state] = {scale_for(state_codec(f, state), maxima.amax_bits[state]).encode,
                     maxima.old_scale[state]};
  }
  for (int64_t at = 0; at < w.length; at += lanes()) {
    Values x = advance(w, f, scales, at);
    store_weight(w, f, scales, x.p, at);
    for_each_moment(f, x, [&](int state, Codec codec, Floats value) OPTBENCH_LAMBDA {
      store_state(w, f, codec, state, w.state[state].codes, scales, value, at);
    });
  }
}

// New values wait here, in L1, for their block's scale. A tile holds several blocks so that one
// block's chain of reduction and divisions overlaps the next block's arithmetic.
struct Tile {
  static constexpr int64_t kLength = int64_t{2} * kLargestBlock;
  HWY_ALIGN float value[kStateCount][kLength];
  StateScales scales[kLength / kSmallestBlock];
};

HWY_INLINE void advance_block(const Window& w, const Formats& f, int64_t block, int64_t tile_start,
                              Tile& tile, StateScales& scales) {
  Values x{};
  const auto for_each_scaled = [&](auto visit) OPTBENCH_LAMBDA {
    if (is_scaled(f.master)) visit(kWeight, f.master, x.p);
    for_each_moment(f, x, [&](int state, Codec codec, Floats value) OPTBENCH_LAMBDA {
      if (is_scaled(codec)) visit(state, codec, value);
    });
  };
  Words amax[kStateCount] = {words(0), words(0), words(0), words(0)};
  for_each_scaled([&](int state, Codec, Floats)
                      OPTBENCH_LAMBDA { scales[state].decode = w.state[state].scales[block]; });
  for (int64_t at = block * w.block; at < (block + 1) * w.block; at += lanes()) {
    x = advance(w, f, scales, at);
    if (!is_scaled(f.master)) store_weight(w, f, scales, x.p, at);
    for_each_moment(f, x, [&](int state, Codec codec, Floats value) OPTBENCH_LAMBDA {
      if (!is_scaled(codec))
        store_state(w, f, codec, state, w.state[state].codes, scales, value, at);
    });
    for_each_scaled([&](int state, Codec, Floats value) OPTBENCH_LAMBDA {
      amax[state] = hn::Max(amax[state], finite_magnitudes(value));
      hn::Store(value, FloatTag(), tile.value[state] + (at - tile_start));
    });
  }
  for_each_scaled([&](int state, Codec codec, Floats) OPTBENCH_LAMBDA {
    scales[state] = scale_for(codec, largest(amax[state]));
    w.state[state].scales[block] = scales[state].decode;
  });
}

HWY_INLINE void update_by_blocks(const Window& w, const Formats& f) {
  Tile tile;
  Values unused{};
  const int64_t blocks = w.length / w.block;
  const int64_t blocks_per_tile = Tile::kLength / w.block;
  for (int64_t first = 0; first < blocks; first += blocks_per_tile) {
    const int64_t count = lesser(blocks_per_tile, blocks - first);
    const int64_t start = first * w.block;
    for (int64_t b = 0; b < count; ++b) advance_block(w, f, first + b, start, tile, tile.scales[b]);
    for (int64_t b = 0; b < count; ++b) {
      for (int64_t i = b * w.block; i < (b + 1) * w.block; i += lanes()) {
        if (is_scaled(f.master))
          store_weight(w, f, tile.scales[b], hn::Load(FloatTag(), tile.value[kWeight] + i),
                       start + i);
        for_each_moment(f, unused, [&](int state, Codec codec, Floats) OPTBENCH_LAMBDA {
          if (!is_scaled(codec)) return;
          store_state(w, f, codec, state, w.state[state].codes, tile.scales[b],
                      hn::Load(FloatTag(), tile.value[state] + i), start + i);
        });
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
  Words amax[kStateCount] = {words(0), words(0), words(0), words(0)};
  for (int64_t at = 0; at < w.length; at += lanes()) {
    Values x = advance(w, w.formats, scales, at);
    amax[kWeight] = hn::Max(amax[kWeight], finite_magnitudes(x.p));
    for_each_moment(w.formats, x, [&](int state, Codec, Floats value) OPTBENCH_LAMBDA {
      amax[state] = hn::Max(amax[state], finite_magnitudes(value));
    });
  }
  for (int state = 0; state < kStateCount; ++state) {
    maxima.amax_bits[state] = greater(maxima.amax_bits[state], largest(amax[state]));
  }
}

template <int... kVariants>
auto update_kernel(int variant, std::integer_sequence<int, kVariants...> /*all*/) {
  static constexpr void (*kKernels[])(const Window&,
                                      const TensorMaxima&) = {&update_window<kVariants>...};
  return kKernels[variant];
}

inline void update(const UpdateRange& range, const TensorMaxima& maxima) {
  const auto kernel = update_kernel(variant_of(range.tensor->formats),
                                    std::make_integer_sequence<int, kVariantCount>());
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
