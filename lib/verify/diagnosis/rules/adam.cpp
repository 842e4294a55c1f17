#include <cmath>
#include <utility>

#include "lib/reference/rounding.h"
#include "lib/verify/diagnosis/implementations.h"

namespace optbench::verify {
namespace {

enum AdamMistake : uint8_t { decays_after_update = 1, eps_in_root };

double predict_adam(GuessedElement& e) {
  const Guess& guess = e.guess;
  const Hyperparameters& h = guess.update.values;
  const Hyperparameters& corrected = guess.in_correction ? *guess.in_correction : h;
  const auto correction = [&](double beta) {
    return h.bias_correction ? 1 - reference::integer_power(beta, guess.update.t) : 1;
  };
  const double g = h.decoupled_weight_decay ? e.g : e.g + e.decay_of(e.p);
  e.next[0] = h.beta1 * e.old[0] + (1 - h.beta1) * g;
  e.next[1] = h.beta2 * e.old[1] + (1 - h.beta2) * g * g;
  e.next[2] = std::max(e.old[2], e.next[1]);
  const double v = e.used(h.amsgrad ? 2 : 1) / correction(corrected.beta2);
  const double d = guess.mistake == eps_in_root ? std::sqrt(v + h.eps) : std::sqrt(v) + h.eps;
  const double update = guess.update_sign * h.lr / correction(corrected.beta1) * e.used(0) / d;
  const double decay = e.decay_of(guess.mistake == decays_after_update ? e.p - update : e.p);
  return e.p - update - (h.decoupled_weight_decay ? h.lr * decay : 0);
}

std::vector<KnownCause> adam_mistakes(const Hyperparameters& h) {
  return {
      own_mistake("decay is applied after the update, so it shrinks the update too",
                  decays_after_update),
      {h.decoupled_weight_decay
           ? "decay is added to the gradient (L2), not decoupled as declared"
           : "decay is decoupled (AdamW), not added to the gradient as declared",
       [](Guess& g) { g.values().decoupled_weight_decay = !g.values().decoupled_weight_decay; }},
      undeclared_variant("eps is added before the bias correction, as in TensorFlow",
                         "tensorflow-eps"),
      undeclared_variant("decay is not multiplied by the learning rate", "unscaled-decay"),
      undeclared_variant("there is no bias correction", "no-bias-correction"),
      {"the first moment has no bias correction", [](Guess& g) { g.fix_correction().beta1 = 0; }},
      {"the second moment has no bias correction", [](Guess& g) { g.fix_correction().beta2 = 0; }},
      own_mistake("eps is added inside the square root", eps_in_root),
      {"amsgrad's maximum is kept, but not used", [](Guess& g) { g.values().amsgrad = false; }},
      {"beta1 and beta2 are swapped",
       [](Guess& g) { std::swap(g.values().beta1, g.values().beta2); }},
      {"the second moment is corrected with beta1",
       [](Guess& g) { g.fix_correction().beta2 = g.values().beta1; }}};
}

struct AdamElement {
  float g;
  float p;
  float m;
  float v;
  float v_max;
};

// The constants of a step, in each of the forms that some program gives them.
struct AdamOperands {
  AdamOperands(reference::Update step, DType dtype)
      : update(std::move(step)),
        h(update.values),
        math(dtype),
        c1(correction(h.beta1)),
        c2(correction(h.beta2)),
        rounded_c1(static_cast<float>(correction(b1))),
        rounded_c2(static_cast<float>(correction(b2))) {
    if (!h.bias_correction) return;
    const auto t = static_cast<float>(update.t);
    from_powf = {1 - std::pow(b1, t), 1 - std::pow(b2, t)};
    // By then either is too small to show. The small term keeps them from going subnormal.
    for (int64_t count = 0; count < std::min<int64_t>(update.t, 20'000); ++count)
      running = {running.first * b1 + 0x1p-100F, running.second * b2 + 0x1p-100F};
    running = {1 - running.first, 1 - running.second};
  }

  double correction(double beta) const {
    return h.bias_correction ? 1 - std::pow(beta, static_cast<double>(update.t)) : 1;
  }
  float coupled() const { return h.decoupled_weight_decay ? 0 : wd; }
  float decoupled() const { return h.decoupled_weight_decay ? wd : 0; }
  float rounded(float value) const { return reference::nearest(math, value); }
  float root(const AdamElement& e) const {
    return std::sqrt(h.amsgrad ? std::max(e.v_max, e.v) : e.v);
  }

  reference::Update update;
  Hyperparameters h;
  DType math;
  float lr = static_cast<float>(h.lr);
  float b1 = static_cast<float>(h.beta1);
  float b2 = static_cast<float>(h.beta2);
  float eps = static_cast<float>(h.eps);
  float wd = static_cast<float>(h.weight_decay);
  double c1;
  double c2;
  float rounded_c1;
  float rounded_c2;
  std::pair<float, float> from_powf{1, 1};
  std::pair<float, float> running{1, 1};
};

template <bool kOnCuda>
void pytorch_adam(const AdamOperands& o, AdamElement& e) {
  const float g = o.rounded(std::fma(e.p, o.coupled(), e.g));
  if (o.h.decoupled_weight_decay)
    e.p = o.rounded(e.p * static_cast<float>(1 - o.h.lr * o.h.weight_decay));
  const auto w1 = static_cast<float>(1 - o.h.beta1);
  const auto w2 = static_cast<float>(1 - o.h.beta2);
  e.m = o.rounded(w1 < 0.5F ? std::fma(w1, g - e.m, e.m) : std::fma(w1 - 1, g - e.m, g));
  const float decayed = o.rounded(e.v * o.b2);
  e.v = o.rounded(kOnCuda ? std::fma(w2, g * g, decayed) : std::fma(w2 * g, g, decayed));
  const float d =
      o.rounded(o.rounded(o.rounded(o.root(e)) / static_cast<float>(std::sqrt(o.c2))) + o.eps);
  const auto size = static_cast<float>(o.h.lr / o.c1);
  e.p = kOnCuda ? std::fma(-size, e.m / d, e.p) : e.p - size * e.m / d;
}

void pytorch_fused_cuda(const AdamOperands& o, AdamElement& e) {
  const float g = std::fma(e.p, o.coupled(), e.g);
  e.p -= o.lr * o.decoupled() * e.p;
  e.m = std::fma(o.b1, e.m, std::fma(-o.b1, g, g));
  e.v = std::fma(o.b2, e.v, std::fma(-o.b2, g * g, g * g));
  e.p -= o.lr / o.rounded_c1 * e.m / (o.root(e) / std::sqrt(o.rounded_c2) + o.eps);
}

template <bool kContracts>
void transformer_engine(const AdamOperands& o, AdamElement& e) {
  const auto sum = [](float a, float b, float c) {
    return kContracts ? std::fma(a, b, c) : a * b + c;
  };
  const float g = sum(o.coupled(), e.p, e.g);
  e.m = sum(o.b1, e.m, (1 - o.b1) * g);
  e.v = sum(o.b2, e.v, (1 - o.b2) * g * g);
  const float update = e.m / o.rounded_c1 / (std::sqrt(e.v / o.rounded_c2) + o.eps);
  e.p = sum(-o.lr, sum(o.decoupled(), e.p, update), e.p);
}

// Its powers are a running product while the count goes up by one, and otherwise come from powf.
template <bool kRuns>
void deepspeed_cpu(const AdamOperands& o, AdamElement& e) {
  const float g = std::fma(e.p, o.coupled(), e.g);
  e.m = std::fma(g, 1 - o.b1, e.m * o.b1);
  e.v = std::fma(g * g, 1 - o.b2, e.v * o.b2);
  const auto [c1, c2] = kRuns ? o.running : o.from_powf;
  const float d = std::fma(std::sqrt(e.v), 1 / std::sqrt(c2), o.eps);
  e.p = std::fma(e.m / d, -o.lr / c1, std::fma(e.p, -o.lr * o.decoupled(), e.p));
}

std::vector<Formula> adam_formulas(const reference::Update& update, DType math) {
  const AdamOperands operands(update, math);
  const auto of = [&](std::string_view owner, void (*apply)(const AdamOperands&, AdamElement&)) {
    return Formula{owner, [=](Element& e) {
                     AdamElement next{e.g, e.p, e.moments[0], e.moments[1], e.moments[2]};
                     apply(operands, next);
                     e = {e.g, next.p, {next.m, next.v}};
                   }};
  };
  return {of("PyTorch's", &pytorch_adam<false>),
          of("PyTorch's", &pytorch_adam<true>),
          of("PyTorch's", &pytorch_fused_cuda),
          of("Transformer Engine's", &transformer_engine<false>),
          of("Transformer Engine's", &transformer_engine<true>),
          of("DeepSpeed's", &deepspeed_cpu<false>),
          of("DeepSpeed's", &deepspeed_cpu<true>)};
}

}  // namespace

Implementations adam_implementations() { return {&predict_adam, &adam_mistakes, &adam_formulas}; }

}  // namespace optbench::verify
