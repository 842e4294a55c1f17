// The two elementwise passes of Muon, between which lib/optim/muon.cpp orthogonalises u and scales
// it to d. kernels/update_rule.h says how a rule is written and included.
//
//   m = mu m + w g      u = mu m + w g under Nesterov, and otherwise m
//   p = (p - lr weight_decay p) - d
//
// w is 1 - mu, or 1 where the momentum is a sum. The first pass has the moment, and writes u in the
// place of a weight. The second has the weight, and reads d in the place of a gradient.
template <>
struct Kernel<Rule::muon> {
  static constexpr int kFewestMoments = 0;
  static constexpr int kMostMoments = 1;
  static constexpr Formats kHot[] = {{kF32, kF32, Codec::none, {kF32}}, {kB16, kF32, kF32, {}}};

  enum Own : uint8_t { old_m, new_m };
  enum Flag : uint8_t { nesterov, moves_weight };

  static void prepare(const auto& values, Coefficients& c) {
    c.own[old_m] = static_cast<float>(values.momentum);
    c.own[new_m] = static_cast<float>(values["sums_gradients"] != 0 ? 1 : 1 - values.momentum);
    c.flags[nesterov] = values.nesterov;
  }

  template <int kMoments>
  static OPTBENCH_INLINE Quotient advance(const Constants& c, Real g, Real* m) {
    if constexpr (kMoments == 0) return {g, g};
    m[0] = c.own[old_m] * m[0] + c.own[new_m] * g;
    return {c.flags[nesterov] ? c.own[old_m] * m[0] + c.own[new_m] * g : m[0], g};
  }

  static OPTBENCH_INLINE Real direction(const Constants& /*c*/, const Quotient& q) {
    return q.numerator;
  }

  static OPTBENCH_INLINE Real descend(const Constants& c, Real p, Real direction) {
    return c.flags[moves_weight] ? p - c.decay * p - direction : direction;
  }
};
