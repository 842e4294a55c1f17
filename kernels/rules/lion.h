// Lion. kernels/update_rule.h says how a rule is written and included.
//
//   p = p - (lr sign(beta1 m + (1 - beta1) g) + lr weight_decay p)
//   m = beta2 m + (1 - beta2) g
template <>
struct Kernel<Rule::lion> {
  static constexpr int kFewestMoments = 1;
  static constexpr int kMostMoments = 1;
  static constexpr Formats kHot[] = {{kF32, kF32, Codec::none, {kF32}},
                                     {kB16, kF32, kF32, {kF32}},
                                     {kB16, kB16, kF32, {kF32}},
                                     {kB16, kB16, kF32, {kB16}}};

  enum Own : uint8_t { blend_old, blend_new, old_m, new_m };

  static void prepare(const auto& values, Coefficients& c) {
    c.own[blend_old] = static_cast<float>(values.beta1);
    c.own[blend_new] = static_cast<float>(1 - values.beta1);
    c.own[old_m] = static_cast<float>(values.beta2);
    c.own[new_m] = static_cast<float>(1 - values.beta2);
  }

  template <int kMoments>
  static OPTBENCH_INLINE Quotient advance(const Constants& c, Real g, Real* m) {
    const Real blend = c.own[blend_old] * m[0] + c.own[blend_new] * g;
    m[0] = c.own[old_m] * m[0] + c.own[new_m] * g;
    return {blend, g};
  }

  // A zero stays zero, so a weight that has never had a gradient only decays. A NaN stays NaN.
  static OPTBENCH_INLINE Real direction(const Constants& /*c*/, const Quotient& q) {
    const Real blend = q.numerator;
    return if_greater(blend, real(0), real(1), if_greater(real(0), blend, real(-1), blend));
  }

  static OPTBENCH_INLINE Real descend(const Constants& c, Real p, Real direction) {
    return p - (c.step_size * direction + c.decay * p);
  }
};
