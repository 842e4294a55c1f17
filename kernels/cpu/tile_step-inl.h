// A tile, and the loop that applies a rule to it. Highway includes this once per target.
#if defined(OPTBENCH_KERNELS_CPU_TILE_STEP_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef OPTBENCH_KERNELS_CPU_TILE_STEP_INL_H
#undef OPTBENCH_KERNELS_CPU_TILE_STEP_INL_H
#else
#define OPTBENCH_KERNELS_CPU_TILE_STEP_INL_H
#endif

#include <hwy/highway.h>

#include "kernels/cpu/arrays-inl.h"
#include "kernels/cpu/rule-inl.h"
#include "kernels/cpu/window.h"

HWY_BEFORE_NAMESPACE();
namespace optbench::kernels::cpu::HWY_NAMESPACE {

inline constexpr int64_t kMostSpans = kTileLength / kSmallestBlock;

// The form in which the rule's loop reads the moments. It has time to finish decoding them while it
// waits for the divider.
enum class Reads : uint8_t { fp32, scaled_fp16, codebook };

// The next tile's gradient, weight and moments, as they are stored. The rule's loop asks memory for
// them, since the short loops around it are over before a load would arrive.
struct NextTile {
  const std::byte* array[kStateCount + 1];
  int64_t element_bytes[kStateCount + 1];

  void set(int index, Codec codec, const void* this_tile) {
    element_bytes[index] = code_bytes(codec);
    array[index] = static_cast<const std::byte*>(this_tile) + kTileLength * code_bytes(codec);
  }

  // Two lines hold 32 elements of the first two arrays, and one those of a narrow moment.
  template <int kMoments>
  HWY_INLINE void prefetch_for(int64_t at) const {
    if (at % 32 != 0) return;
    for (int index = 0; index < 2 + kMoments; ++index)
      prefetch(array[index], 1, at * element_bytes[index], index < 2 ? 128 : 64);
  }
};

struct Tile {
  Constants constants;
  int64_t length;
  int64_t span;       // elements that share a scale
  bool grad_is_bf16;  // and otherwise it is fp32
  bool measures;      // the rule's loop fills in `peaks`
  const void* grad;
  uint16_t* bf16_param;  // if it is not null, the rule's loop casts the weight into it
  NextTile next;
  // Where the new values go, in fp32. It is a `buffer`, or an fp32 array that is updated in place.
  float* state[kStateCount];
  // The old moments, in the form that Reads names, with a scale for each span.
  const void* moment[kMostMoments];
  float scales[kMostMoments][kMostSpans];
  float factors[kStateCount][kMostSpans];  // the scales that the new values are encoded with
  bool fits[kStateCount];  // those scales are known to bring every value within the format
  // For each span, lanes among which is the largest magnitude of a new moment, NaNs included.
  HWY_ALIGN uint32_t peaks[kMostMoments][kMostSpans][kMaxLanes];
  HWY_ALIGN float buffer[kStateCount + 1][kTileLength];
  HWY_ALIGN uint16_t halves[kMostMoments][kTileLength];
  HWY_ALIGN uint16_t drawn[kTileLength + 2 * kMaxLanes];
};

// `peak`, with each lane raised to the magnitudes of `x` in that lane.
HWY_INLINE Words raised(Words peak, Pair x) {
  return hn::Max(peak, hn::Max(magnitude_bits(x.low), magnitude_bits(x.high)));
}

template <Reads kReads>
HWY_INLINE Pair read_moment(const void* moment, const CodeTable& table, float scale, int64_t at) {
  if (kReads == Reads::fp32) return load(Codec::fp32, moment, at);
  if (kReads == Reads::scaled_fp16) return times(load_fp16(moment, at), floats(scale));
  return {values_of_codes(table, moment, at, floats(scale)),
          values_of_codes(table, moment, at + lanes(), floats(scale))};
}

// Without kMoves, the weight is neither read nor changed.
template <Rule kRule, int kMoments, bool kMoves, Reads kReads>
// NOLINTNEXTLINE(readability-function-cognitive-complexity): its stages share registers
HWY_NOINLINE void advance_tile(const Window& w, Tile& tile) {
  const Constants& c = tile.constants;
  // Copies that no store can alias.
  const void* const grad = tile.grad;
  const bool grad_is_bf16 = tile.grad_is_bf16;
  const bool measures = tile.measures;
  const bool streams = w.streams_param;
  uint16_t* const param = tile.bf16_param;
  float* const weight = tile.state[kWeight];
  const void* old_moments[kMostMoments];
  const CodeTable* tables[kMostMoments];
  Words peaks[kMostMoments];
  for (int k = 0; k < kMoments; ++k) {
    old_moments[k] = tile.moment[k];
    tables[k] = &code_table(w.formats.moment[k]);
    peaks[k] = words(0);
  }
  int64_t span = 0;
  int64_t last_of_span = tile.span - pair_lanes();

  const auto start = [&](int64_t at) OPTBENCH_LAMBDA {
    tile.next.prefetch_for<kMoments>(at);
    Pair g = grad_is_bf16 ? load(Codec::bf16, grad, at) : load(Codec::fp32, grad, at);
    if (c.scales) g = c.grad_scale * g;
    if (kMoves && HWY_UNLIKELY(c.coupled)) g = g + c.l2 * load(Codec::fp32, weight, at);
    Pair m[kMostMoments] = {};
    for (int k = 0; k < kMoments; ++k)
      m[k] = read_moment<kReads>(old_moments[k], *tables[k], tile.scales[k][span], at);
    const Quotient quotient = Kernel<kRule>::template advance<kMoments>(c, g, m);
    for (int k = 0; k < kMoments; ++k) {
      float* to =
          kReads == Reads::fp32 ? tile.state[kFirstMoment + k] : tile.buffer[kFirstMoment + k];
      store_nearest_canonical(Codec::fp32, m[k], to, at);
    }
    if (!measures) return quotient;
    for (int k = 0; k < kMoments; ++k) peaks[k] = raised(peaks[k], m[k]);
    if (HWY_UNLIKELY(at == last_of_span)) {
      for (int k = 0; k < kMoments; ++k) {
        hn::Store(peaks[k], WordTag(), tile.peaks[k][span]);
        peaks[k] = words(0);
      }
      ++span;
      last_of_span += tile.span;
    }
    return quotient;
  };
  const auto cast = [&](int64_t at) OPTBENCH_LAMBDA {
    store_nearest(Codec::bf16, load(Codec::fp32, weight, at), param, at, streams);
  };
  // The cast is one more stage, two pairs behind.
  const int64_t cast_lag = lesser(2 * pair_lanes(), tile.length);
  run_in_stages<kRule>(c, tile.length, start, [&](int64_t at, Pair direction) OPTBENCH_LAMBDA {
    if (!kMoves) return;
    const Pair p = Kernel<kRule>::descend(c, load(Codec::fp32, weight, at), direction);
    store_nearest_canonical(Codec::fp32, p, weight, at);
    if (param != nullptr && HWY_LIKELY(at >= cast_lag)) cast(at - cast_lag);
  });
  if (!kMoves || param == nullptr) return;
  for (int64_t at = tile.length - cast_lag; at < tile.length; at += pair_lanes()) cast(at);
}

// A rule's loops, by what they read. Only the first is there for every rule.
struct TileSteps {
  void (*of[3])(const Window&, Tile&) = {};

  auto operator[](Reads reads) const { return of[static_cast<int>(reads)]; }
};

template <Rule kRule>
constexpr bool has_hot_scales(int moments) {
  // NOLINTNEXTLINE(readability-use-anyofallof): a lambda would not inherit the instruction set
  for (const Formats& formats : Kernel<kRule>::kHot) {
    if (formats.scaling != Scaling::none && moment_count(formats) == moments) return true;
  }
  return false;
}

template <Rule kRule, int kMoments, bool kMoves>
constexpr TileSteps tile_steps() {
  TileSteps steps{{&advance_tile<kRule, kMoments, kMoves, Reads::fp32>}};
#ifdef OPTBENCH_HARDWARE_FP16
  if constexpr (has_hot_scales<kRule>(kMoments)) {
    steps.of[1] = &advance_tile<kRule, kMoments, kMoves, Reads::scaled_fp16>;
    if constexpr (kMoves) steps.of[2] = &advance_tile<kRule, kMoments, kMoves, Reads::codebook>;
  }
#endif
  return steps;
}

}  // namespace optbench::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
