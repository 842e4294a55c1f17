// The bound admits each honest way to write Adam, and rejects ways that are slightly wrong.
#include "lib/verify/bounds/step_bound.h"

#include <gtest/gtest.h>

#include <cmath>
#include <map>
#include <random>

#include "lib/reference/rounding.h"
#include "tests/support/properties.h"

namespace optbench::test {
namespace {

struct Element {
  float g, p, m, v;
};

struct Setting {
  Hyperparameters h;
  int64_t t;
};

using Formula = std::function<Element(const Setting&, Element)>;

float f(double value) { return static_cast<float>(value); }
float flushed(float value) { return std::fabs(value) < 0x1p-126F ? 0 : value; }
double correction(double beta, int64_t t) { return 1 - std::pow(beta, static_cast<double>(t)); }

float bf16(float value) {
  reference::round_nearest(DType::bf16, {&value, 1});
  return value;
}

// With lerp, fused multiply-adds and the decay as a factor.
Element like_pytorch(const Setting& s, Element x) {
  const Hyperparameters& h = s.h;
  if (h.decoupled_weight_decay) {
    x.p *= f(1 - h.lr * h.weight_decay);
  } else {
    x.g = std::fma(x.p, f(h.weight_decay), x.g);
  }
  const float w = f(1 - h.beta1);
  x.m = w < 0.5F ? std::fma(w, x.g - x.m, x.m) : std::fma(w - 1, x.g - x.m, x.g);
  x.v = std::fma(f(1 - h.beta2) * x.g, x.g, x.v * f(h.beta2));
  x.p -= f(h.lr / correction(h.beta1, s.t)) * x.m /
         (std::sqrt(x.v) / f(std::sqrt(correction(h.beta2, s.t))) + f(h.eps));
  return x;
}

// Betas in fp32, powers as running products, reciprocal multiplies, and subnormals flushed.
Element like_fast_math(const Setting& s, Element x) {
  const float b1 = f(s.h.beta1);
  const float b2 = f(s.h.beta2);
  float power1 = 1;
  float power2 = 1;
  for (int64_t i = 0; i < s.t; ++i) {
    power1 = flushed(power1 * b1);
    power2 = flushed(power2 * b2);
  }
  const auto divide = [](float a, float b) { return flushed(a * (1 / b)); };
  const float decay = flushed(f(s.h.weight_decay) * x.p);
  const float g = flushed(flushed(x.g) + (s.h.decoupled_weight_decay ? 0 : decay));
  x.m = flushed(flushed(b1 * flushed(x.m)) + flushed((1 - b1) * g));
  x.v = flushed(b2 * flushed(x.v)) + flushed(flushed((1 - b2) * g) * g);
  const float update =
      divide(divide(x.m, 1 - power1), std::sqrt(divide(x.v, 1 - power2)) + f(s.h.eps));
  x.p -= flushed(f(s.h.lr) * (update + (s.h.decoupled_weight_decay ? decay : 0)));
  return x;
}

Element all_in_bf16(const Setting& s, Element x) {
  const Hyperparameters& h = s.h;
  if (h.decoupled_weight_decay) {
    x.p = bf16(x.p * f(1 - h.lr * h.weight_decay));
  } else {
    x.g = bf16(x.g + bf16(f(h.weight_decay) * x.p));
  }
  x.m = bf16(bf16(f(h.beta1) * x.m) + bf16(f(1 - h.beta1) * x.g));
  x.v = bf16(bf16(f(h.beta2) * x.v) + bf16(f(1 - h.beta2) * bf16(x.g * x.g)));
  const float d =
      bf16(bf16(bf16(std::sqrt(x.v)) / f(std::sqrt(correction(h.beta2, s.t)))) + f(h.eps));
  x.p = bf16(x.p - bf16(f(h.lr / correction(h.beta1, s.t)) * bf16(x.m / d)));
  return x;
}

// The worst error over its bound, on elements whose gradients are about `scale`.
double worst_ratio(const Formula& formula, const Setting& setting, float scale,
                   DType math = DType::fp32) {
  std::mt19937 generator(static_cast<uint32_t>(setting.t));
  std::normal_distribution<float> normal;
  std::array<std::vector<float>, 4> in;
  for (size_t i = 0; i < verify::kTileLength; ++i) {
    const float size = scale * std::exp(normal(generator));
    in[0].push_back(size * normal(generator));
    in[1].push_back(0.02F * normal(generator));
    in[2].push_back(0.3F * size * normal(generator));
    in[3].push_back(size * size);
  }
  for (std::vector<float>& values : in) reference::round_nearest(math, values);
  verify::TileEstimates tile{};
  const std::vector<float> none(verify::kTileLength);
  verify::TileInputs inputs{in[0], in[1].data(), {in[2].data(), in[3].data()}};
  std::fill(inputs.moments.begin() + 2, inputs.moments.end(), none.data());
  verify::make_step_bound({setting.h, setting.t}, math)->estimate(inputs, tile);
  double worst = 0;
  for (size_t i = 0; i < verify::kTileLength; ++i) {
    const Element out = formula(setting, {in[0][i], in[1][i], in[2][i], in[3][i]});
    for (const auto& [value, estimates] : {std::pair{out.p, &tile.weight},
                                           {out.m, tile.moments.data()},
                                           {out.v, &tile.moments[1]}}) {
      const double ratio = std::fabs(value - estimates->value.at(i)) / estimates->bound.at(i);
      worst = ratio <= worst ? worst : ratio;
      if (std::isnan(worst)) return worst;
    }
  }
  return worst;
}

TEST(StepBound, AdmitsHonestVariantsAtAnySetting) {
  check_property(300, [] {
    Setting setting{};
    setting.h.lr = std::stod(pick({"1", "0.01", "3e-4", "1e-6"}));
    setting.h.beta1 = std::stod(pick({"0", "0.1", "0.5", "0.9", "0.99"}));
    setting.h.beta2 = std::stod(pick({"0", "0.25", "0.95", "0.999", "0.9999"}));
    setting.h.eps = std::stod(pick({"1e-3", "1e-8", "1e-15"}));
    setting.h.weight_decay = std::stod(pick({"0", "0.01", "0.5"}));
    setting.h.decoupled_weight_decay = pick_int(0, 1) == 1;
    setting.t = std::stoi(pick({"1", "2", "3", "17", "300", "2000"}));
    const float scale = std::stof(pick({"1e-37", "1e-20", "1e-8", "1e-3", "1", "1e12"}));
    RC_ASSERT(worst_ratio(&like_pytorch, setting, scale) <= 1);
    RC_ASSERT(worst_ratio(&like_fast_math, setting, scale) <= 1);
    RC_ASSERT(worst_ratio(&all_in_bf16, setting, scale, DType::bf16) <= 1);
  });
}

TEST(StepBound, RejectsSlightlyWrongFormulas) {
  const auto with = [](void (*change)(Setting&)) -> Formula {
    return [=](Setting setting, Element x) {
      change(setting);
      return like_pytorch(setting, x);
    };
  };
  const std::map<std::string, Formula> faults{
      {"the step count is one behind", with([](Setting& s) { --s.t; })},
      {"beta1 is rounded to bf16", with([](Setting& s) { s.h.beta1 = bf16(f(s.h.beta1)); })},
      {"beta2 is off by 1e-5", with([](Setting& s) { s.h.beta2 -= 1e-5; })},
      {"eps is added before the correction",
       with([](Setting& s) { s.h.eps /= std::sqrt(correction(s.h.beta2, s.t)); })},
      {"the decay is dropped", with([](Setting& s) { s.h.weight_decay = 0; })},
      {"the decay is coupled", with([](Setting& s) { s.h.decoupled_weight_decay = false; })},
      {"lr is 0.1% high", with([](Setting& s) { s.h.lr *= 1.001; })}};
  for (const auto& [name, formula] : faults)
    EXPECT_GT(worst_ratio(formula, {{}, 300}, 1e-5F), 5) << name;
}

}  // namespace
}  // namespace optbench::test
