template <>
struct Kernel<Rule::toy> {
  static constexpr int kFewestMoments = 4;
  static constexpr int kMostMoments = 4;
  static constexpr Formats kHot[] = {{kB16, kF32, kF32, {kF32, kF32, kF32, kF32}}};

  static void prepare(const auto& values, Coefficients& c) {
    c.own[0] = static_cast<float>(values["alpha"]);
  }

  template <int kMoments>
  static OPTBENCH_INLINE Quotient advance(const Constants& c, Real g, Real* m) {
    m[0] = c.own[0] * m[0] + g;
    m[1] = m[1] + g;
    m[2] = c.own[0] * m[2];
    m[3] = c.own[0] * m[3];
    return {m[0] + m[1] + m[2] * m[3], g};
  }

  static OPTBENCH_INLINE Real direction(const Constants& /*c*/, const Quotient& q) {
    return q.numerator;
  }

  static OPTBENCH_INLINE Real descend(const Constants& c, Real p, Real direction) {
    return p - c.step_size * direction;
  }
};
