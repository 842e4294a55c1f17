#include <gtest/gtest.h>

#include <array>
#include <cmath>
#include <vector>

#include "kernels/codecs.h"
#include "kernels/cpu/kernel_set.h"
#include "kernels/variants.h"
#include "lib/reference/random.h"

namespace optbench::test {
namespace {

TEST(Draws, EqualTheReferenceBeyondTwoToThe32Pairs) {
  const reference::RandomStream stream(11, reference::Purpose{2}, 5, 9);
  const uint64_t key = kernels::rounding_key(11, kernels::kFirstMoment + 1, 5, 9);
  constexpr int64_t kFirst = (int64_t{1} << 33) - 15;
  std::vector<uint16_t> draws(32);
  stream.fill_draws(kFirst, draws);
  for (int64_t i = 0; i < std::ssize(draws); ++i)
    EXPECT_EQ(kernels::draw(key, kFirst + i), draws[static_cast<size_t>(i)]);
  EXPECT_NE(kernels::draw(key, kFirst + 15), kernels::draw(key, 0));
}

TEST(Draws, TheWorkloadsBitsAreTheSameOneByOneBeyondTwoToThe32) {
  const reference::RandomStream stream(11, reference::Purpose::gradient_angle, 5, 9);
  constexpr int64_t kWrap = int64_t{1} << 32;
  std::vector<uint32_t> bits(32);
  stream.fill(kWrap - 16, bits);
  for (uint32_t i = 0; i < bits.size(); ++i) EXPECT_EQ(stream.at(kWrap - 16 + i), bits[i]);
  EXPECT_NE(stream.at(kWrap), stream.at(0));
}

// Pearson's statistic for the top four bits of two draws, in deviations from that of independent
// uniform ones.
template <class First, class Second>
double dependence(First first, Second second) {
  constexpr int kSamples = 1 << 15;
  std::array<int, 256> counts{};
  for (int64_t i = 0; i < kSamples; ++i) ++counts.at((first(i) >> 12) * 16 + (second(i) >> 12));
  const double expected = kSamples / 256.0;
  double sum = 0;
  for (const int count : counts) sum += (count - expected) * (count - expected) / expected;
  return std::fabs(sum - 255) / std::sqrt(2 * 255.0);
}

TEST(Draws, AreIndependentBetweenElementsStatesAndSteps) {
  const auto of = [](int state, int64_t step, int64_t index) {
    return kernels::draw(kernels::rounding_key(3, state, 0, static_cast<uint64_t>(step)), index);
  };
  const auto even = [&](int64_t i) { return of(1, 1, 2 * i); };
  for (const int64_t apart : {1, 2, 3, 256, 768, 1 << 17})
    EXPECT_LT(dependence(even, [&](int64_t i) { return of(1, 1, 2 * i + apart); }), 5) << apart;
  EXPECT_LT(dependence(even, [&](int64_t i) { return of(2, 1, 2 * i); }), 5);
  EXPECT_LT(dependence([&](int64_t t) { return of(1, 2 * t, 7); },
                       [&](int64_t t) { return of(1, 2 * t + 1, 7); }),
            5);
  EXPECT_GT(dependence(even, [&](int64_t i) { return even(i) ^ 0x5555; }), 5);
}

// After one step of Adam from zero, with m = g / 3.
std::vector<uint16_t> first_moments(const kernels::cpu::KernelSet& set,
                                    const kernels::IndexMap& logical,
                                    const std::vector<uint16_t>& grad) {
  std::vector<uint16_t> param(grad.size());
  std::vector<uint16_t> m(grad.size());
  std::vector<uint16_t> v(grad.size());
  const kernels::Codec bf16 = kernels::Codec::bf16;
  const kernels::TensorWork tensor{
      .length = std::ssize(grad),
      .param = param.data(),
      .state = {{}, {m.data()}, {v.data()}},
      .formats = {bf16, bf16, kernels::Codec::none, {bf16, bf16}, kernels::Scaling::none, true},
      .logical = logical};
  kernels::Coefficients c;
  c.own[kernels::Kernel<kernels::Rule::adam>::new_m] = 1.0F / 3;
  set.update({&tensor, kernels::variant_of(tensor.formats), grad.data(), &c, 1, 0, tensor.length},
             {});
  return m;
}

TEST(Draws, EachInstructionSetFollowsAShardsOffsetAndRuns) {
  const std::vector<uint16_t> ones(1101, 0x3F80);
  const uint64_t key = kernels::rounding_key(0, kernels::kFirstMoment, 0, 0);
  constexpr int64_t kCarry = int64_t{1} << 33;
  const kernels::IndexMap maps[] = {{},
                                    {.base = 6},
                                    {.base = 7},
                                    {.base = kCarry - 500},
                                    {.base = kCarry - 501},
                                    {.stride = 111, .base = 37, .run = 37, .first = 5},
                                    {.stride = 4, .base = 1, .run = 1}};
  for (const kernels::IndexMap& map : maps) {
    std::vector<uint16_t> expected;
    for (int64_t i = 0; i < std::ssize(ones); ++i) {
      expected.push_back(static_cast<uint16_t>(kernels::encode_stochastic(
          kernels::Codec::bf16, 1.0F / 3, kernels::draw(key, kernels::locate(map, i).index))));
    }
    for (const kernels::cpu::KernelSet& set : kernels::cpu::kernel_sets())
      EXPECT_EQ(first_moments(set, map, ones), expected) << set.isa << " from " << map.base;
  }
}

}  // namespace
}  // namespace optbench::test
