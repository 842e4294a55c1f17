// The elementwise passes of Adafactor. lib/optim/adafactor.cpp takes the sums between them, and
// makes a matrix's directions itself. kernels/update_rule.h says how a rule is written and
// included.
//
//   v = b v + w (g^2 + added)      d = g / max(sqrt(v), least)      for a vector
//   u = a d, or with momentum u = m = beta1 m + (1 - beta1) a d
//   p = p - (u + k p)
//
// The first pass has v as its moment, and writes d in the place of a weight. The second has the
// weight and any m, reads d in the place of a gradient, and has a and k as its step size and decay.
template <>
struct Kernel<Rule::adafactor> {
  static constexpr int kFewestMoments = 0;
  static constexpr int kMostMoments = 1;
  static constexpr Formats kHot[] = {{kF32, kF32, Codec::none, {}}, {kB16, kF32, kF32, {}}};

  enum Own : uint8_t { old_v, new_v, added, least, old_m, new_m };
  enum Flag : uint8_t { moves_weight };

  static void prepare(const auto& values, Coefficients& c) {
    const double w = real_power(static_cast<double>(c.step), values["beta2_decay"]);
    c.own[old_v] = static_cast<float>(1 - w);
    c.own[new_v] = static_cast<float>(w);
    c.own[values.choice("form") == "transformers" ? added : least] =
        static_cast<float>(values["eps1"]);
    c.own[old_m] = static_cast<float>(values.beta1);
    c.own[new_m] = static_cast<float>(1 - values.beta1);
  }

  template <int kMoments>
  static OPTBENCH_INLINE Quotient advance(const Constants& c, Real g, Real* m) {
    if constexpr (kMoments == 0) return {c.step_size * g, g};
    if (c.flags[moves_weight]) {
      m[0] = c.own[old_m] * m[0] + c.own[new_m] * (c.step_size * g);
      return {m[0], g};
    }
    m[0] = c.own[old_v] * m[0] + c.own[new_v] * (g * g + c.own[added]);
    return {g, m[0]};
  }

  static OPTBENCH_INLINE Real direction(const Constants& c, const Quotient& q) {
    if (c.flags[moves_weight]) return q.numerator;
    const Real root = square_root(q.denominator);
    const Real floor = c.own[least] * real(1);
    return q.numerator / if_greater(floor, root, floor, root);
  }

  static OPTBENCH_INLINE Real descend(const Constants& c, Real p, Real direction) {
    return c.flags[moves_weight] ? p - (direction + c.decay * p) : direction;
  }
};
