// Adam and AdamW. kernels/update_rule.h says how a rule is written and included.
//
//   m = beta1 m + (1 - beta1) g      v = beta2 v + (1 - beta2) g^2
//   p = p - (lr / (1 - beta1^t) m / (sqrt(v) / sqrt(1 - beta2^t) + eps) + lr weight_decay p)
//
// Under amsgrad a third moment, the largest v so far, takes the place of v in the last line.
template <>
struct Kernel<Rule::adam> {
  static constexpr int kFewestMoments = 2;
  static constexpr int kMostMoments = 3;
  static constexpr Formats kHot[] = {
      {kF32, kF32, Codec::none, {kF32, kF32}},
      {kB16, kF32, kF32, {kF32, kF32}},
      {kB16, kB16, kF32, {kF32, kF32}},
      {kB16, kF32, kF32, {kB16, kB16}},
      {kB16, kB16, kF32, {kB16, kB16}},
      {kB16, kB16, Codec::none, {kB16, kB16}},
      {kB16, kB16, kF32, {kB16, kB16}, Scaling::none, true},
      {kB16, kB16, Codec::none, {kB16, kB16}, Scaling::none, true},
      {kB16, kF32, Codec::remainder, {kF32, kF32}},
      {kB16, kB16, Codec::remainder, {kB16, kB16}},
      {kB16, kB16, kF32, {Codec::scaled_fp8, Codec::scaled_fp8}, Scaling::block},
      {kB16, kB16, kF32, {Codec::signed_codebook, Codec::unsigned_codebook}, Scaling::block},
      {kB16, kF32, Codec::kahan, {kF32, kF32}},
      {kB16, kB16, Codec::kahan, {kB16, kB16}}};

  static constexpr bool kTakesRoot = true;

  enum Own : uint8_t { old_m, new_m, old_v, new_v, root_correction, eps };

  static void prepare(const auto& values, Coefficients& c) {
    const auto correction = [&](double beta) {
      return values.bias_correction ? 1 - power(beta, c.step) : 1;
    };
    c.own[old_m] = static_cast<float>(values.beta1);
    c.own[new_m] = static_cast<float>(1 - values.beta1);
    c.own[old_v] = static_cast<float>(values.beta2);
    c.own[new_v] = static_cast<float>(1 - values.beta2);
    c.own[root_correction] = static_cast<float>(1 / std::sqrt(correction(values.beta2)));
    c.own[eps] = static_cast<float>(values.eps);
    c.step_size = static_cast<float>(values.lr / correction(values.beta1));
  }

  template <int kMoments>
  static OPTBENCH_INLINE Quotient advance(const Constants& c, Real g, Real* m) {
    m[0] = c.own[old_m] * m[0] + c.own[new_m] * g;
    m[1] = c.own[old_v] * m[1] + c.own[new_v] * (g * g);
    if constexpr (kMoments == 3) m[2] = if_greater(m[1], m[2], m[1], if_nan(m[1], m[1], m[2]));
    return {m[0], m[kMoments - 1]};
  }

  static OPTBENCH_INLINE Real direction(const Constants& c, const Quotient& q) {
    return q.numerator / (c.own[root_correction] * q.denominator + c.own[eps]);
  }

  static OPTBENCH_INLINE Real descend(const Constants& c, Real p, Real direction) {
    return p - (c.step_size * direction + c.decay * p);
  }
};
