// SGD, as PyTorch defines it. kernels/update_rule.h says how a rule is written and included.
//
//   b = momentum b + (1 - dampening) g, but g on the first step
//   p = p - lr (g + momentum b) under Nesterov, and otherwise p - lr b
template <>
struct Kernel<Rule::sgd> {
  static constexpr int kFewestMoments = 0;
  static constexpr int kMostMoments = 1;
  static constexpr Formats kHot[] = {{kF32, kF32, Codec::none, {kF32}}, {kB16, kF32, kF32, {kF32}}};

  enum Own : uint8_t { momentum, undampened };
  enum Flag : uint8_t { nesterov, is_first };

  static void prepare(const auto& values, Coefficients& c) {
    c.own[momentum] = static_cast<float>(values.momentum);
    c.own[undampened] = static_cast<float>(1 - values.dampening);
    c.flags[nesterov] = values.nesterov;
    c.flags[is_first] = c.step == 1;
    // As in PyTorch, no decay adds nothing, where 0 times an infinite weight would add NaN.
    c.coupled = values.weight_decay != 0;
  }

  template <int kMoments>
  static OPTBENCH_INLINE Quotient advance(const Constants& c, Real g, Real* m) {
    if constexpr (kMoments == 0) return {g, g};
    m[0] = c.flags[is_first] ? g : c.own[momentum] * m[0] + c.own[undampened] * g;
    return {c.flags[nesterov] ? g + c.own[momentum] * m[0] : m[0], g};
  }

  static OPTBENCH_INLINE Real direction(const Constants& /*c*/, const Quotient& q) {
    return q.numerator;
  }

  static OPTBENCH_INLINE Real descend(const Constants& c, Real p, Real direction) {
    return p - c.step_size * direction;
  }
};
