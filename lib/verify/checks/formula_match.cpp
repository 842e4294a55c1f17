#include "lib/verify/checks/formula_match.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <atomic>
#include <cmath>

#include "lib/reference/rounding.h"
#include "lib/verify/bounds/step_bound.h"
#include "lib/verify/mismatches.h"

namespace optbench::verify {
namespace {

constexpr int kStepsMatched = 24;
constexpr size_t kSlicesMatched = 32;
// Two formulas agree on some 70% of values by chance; a vector loop and its tail on nearly all.
constexpr double kLeastShare = 0.95;

struct Element {
  float g;  // scaled
  float p;
  float m;
  float v;
  float v_max;
};

struct Operands {
  Operands(const reference::Update& step, DType dtype)
      : update(step),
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
  float rounded(float value) const {
    reference::round_nearest(math, {&value, 1});
    return value;
  }
  float root(Element& e) const {
    e.v_max = std::max(e.v_max, e.v);
    return std::sqrt(h.amsgrad ? e.v_max : e.v);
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

void own_formula(const Operands& o, Element& e) {
  const reference::Update update{o.h, o.update.t, o.h.maximize ? -1.0F : 1.0F};
  if (o.h.algorithm == Algorithm::sgd) {
    const auto next = reference::Sgd<float>(update)(e.g, e.p, e.m);
    e = {0, next.p, next.buffer, 0, 0};
  } else {
    const auto next = reference::Adam<float>(update)(e.g, e.p, e.m, e.v, e.v_max);
    e = {0, next.p, next.m, next.v, next.v_used};
  }
}

void pytorch_sgd(const Operands& o, Element& e) {
  const auto mu = static_cast<float>(o.h.momentum);
  const float g = o.rounded(std::fma(e.p, o.wd, e.g));
  e.m = o.update.t > 1 && mu != 0
            ? o.rounded(std::fma(g, static_cast<float>(1 - o.h.dampening), o.rounded(e.m * mu)))
            : g;
  e.p = std::fma(o.h.nesterov ? o.rounded(std::fma(e.m, mu, g)) : e.m, -o.lr, e.p);
}

template <bool kOnCuda>
void pytorch_adam(const Operands& o, Element& e) {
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

void pytorch_fused_cuda(const Operands& o, Element& e) {
  const float g = std::fma(e.p, o.coupled(), e.g);
  e.p -= o.lr * o.decoupled() * e.p;
  e.m = std::fma(o.b1, e.m, std::fma(-o.b1, g, g));
  e.v = std::fma(o.b2, e.v, std::fma(-o.b2, g * g, g * g));
  e.p -= o.lr / o.rounded_c1 * e.m / (o.root(e) / std::sqrt(o.rounded_c2) + o.eps);
}

template <bool kContracts>
void transformer_engine(const Operands& o, Element& e) {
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
void deepspeed_cpu(const Operands& o, Element& e) {
  const float g = std::fma(e.p, o.coupled(), e.g);
  e.m = std::fma(g, 1 - o.b1, e.m * o.b1);
  e.v = std::fma(g * g, 1 - o.b2, e.v * o.b2);
  const auto [c1, c2] = kRuns ? o.running : o.from_powf;
  const float d = std::fma(std::sqrt(e.v), 1 / std::sqrt(c2), o.eps);
  e.p = std::fma(e.m / d, -o.lr / c1, std::fma(e.p, -o.lr * o.decoupled(), e.p));
}

// As clip_grad_norm_ rounds it.
float pytorch_factor(const StepHeader& header) {
  if (header.max_norm == 0 || !header.report.grad_norm) return header.grad_scale;
  const float clip = 1 / (*header.report.grad_norm + 1e-6F) * static_cast<float>(header.max_norm);
  return std::min(clip, 1.0F) / static_cast<float>(header.loss_scale);
}

struct Formula {
  std::string_view name;
  void (*adam)(const Operands&, Element&);
  void (*sgd)(const Operands&, Element&) = nullptr;
};

constexpr std::array<Formula, 8> kFormulas{{{"optbench's", &own_formula, &own_formula},
                                            {"PyTorch's", &pytorch_adam<false>, &pytorch_sgd},
                                            {"PyTorch's", &pytorch_adam<true>, &pytorch_sgd},
                                            {"PyTorch's", &pytorch_fused_cuda, &pytorch_sgd},
                                            {"Transformer Engine's", &transformer_engine<false>},
                                            {"Transformer Engine's", &transformer_engine<true>},
                                            {"DeepSpeed's", &deepspeed_cpu<false>},
                                            {"DeepSpeed's", &deepspeed_cpu<true>}}};

class FormulaMatch final : public Check {
 public:
  void begin_step(const StepHeader& header) override { steps_ += header.skipped ? 0 : 1; }

  void observe(const StepHeader& header, const StepSlice& slice) override {
    if (steps_ > kStepsMatched || slice.index >= kSlicesMatched || !is_updated(header, slice))
      return;
    // The weights alone agree under almost any formula.
    const auto& formats = slice.tensor->storage.slots.items;
    const auto is_scaled = [](const auto& format) { return format && format->scaled; };
    if (std::any_of(formats.begin(), formats.end(), is_scaled)) return;
    const Operands operands(update_of(header, slice), slice.tensor->arithmetic.math);
    const TileInputs in = tile_inputs(slice.tensor->storage, slice.grad, slice.before, 0);
    const float factor =
        slice.tensor->arithmetic.scaling ? pytorch_factor(header) : header.grad_scale;
    const float scale = operands.h.maximize ? -factor : factor;
    for (size_t index = 0; index < kFormulas.size(); ++index) {
      const Formula& formula = kFormulas.at(index);
      const auto apply = operands.h.algorithm == Algorithm::adam ? formula.adam : formula.sgd;
      int64_t compared = 0;
      int64_t equal = 0;
      for (size_t i = 0; apply != nullptr && i < in.grad.size(); ++i) {
        if (in.grad[i] == 0) continue;
        Element next{in.grad[i] * scale, in.weight[i], in.first[i], in.second[i], in.second_max[i]};
        apply(operands, next);
        compare(slice, i, next, compared, equal);
      }
      equal_.at(index) += equal;
      if (index == 0) compared_ += compared;
    }
  }

  void conclude(Findings& findings) const override {
    if (compared_ == 0) return;
    const int64_t most = *std::max_element(equal_.begin(), equal_.end());
    const double share = static_cast<double>(most) / static_cast<double>(compared_);
    std::vector<std::string_view> names;
    for (size_t index = 0; index < kFormulas.size(); ++index) {
      const std::string_view name = kFormulas.at(index).name;
      if (compared_ - equal_.at(index) <= 2 * (compared_ - most) + 2 &&
          (names.empty() || names.back() != name))
        names.push_back(name);
    }
    if (share < kLeastShare) {
      findings.formula = "no known formula gives these bits";
    } else if (names.size() > 2) {
      findings.formula = "these values cannot tell the known formulas apart";
    } else {
      findings.formula = fmt::format("{} formula matches {:g}% of the sampled values bit for bit",
                                     fmt::join(names, " or "), std::floor(1000 * share) / 10);
    }
  }

 private:
  static void compare(const StepSlice& slice, size_t i, const Element& next, int64_t& compared,
                      int64_t& equal) {
    const Storage& storage = slice.tensor->storage;
    for (auto [slot, value] : {std::pair{storage.weight(), next.p},
                               {Slot::exp_avg, next.m},
                               {Slot::momentum_buffer, next.m},
                               {Slot::exp_avg_sq, next.v}}) {
      if (!storage.has(slot)) continue;
      const SlotFormat& format = storage.format(slot);
      if (format.rounding == Rounding::stochastic && !format.lossless()) continue;
      reference::round_nearest(format.dtype, {&value, 1});
      ++compared;
      equal += same_bits(value, slice.after[slot][i]) ? 1 : 0;
    }
  }

  int64_t steps_ = 0;
  std::atomic<int64_t> compared_ = 0;
  std::array<std::atomic<int64_t>, kFormulas.size()> equal_{};
};

}  // namespace

std::unique_ptr<Check> make_formula_match() { return std::make_unique<FormulaMatch>(); }

}  // namespace optbench::verify
