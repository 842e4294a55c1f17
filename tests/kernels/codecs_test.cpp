// Every conversion in the project, against the table of each format's values.
#include "kernels/codecs.h"

#include <gtest/gtest.h>

#include <numeric>
#include "kernels/cpu/kernel_set.h"
#include "kernels/scales.h"
#include "lib/reference/rounding.h"
#include "tests/support/format_table.h"

namespace optbench::test {
namespace {

using kernels::Codec;

class Conversion : public testing::TestWithParam<DType> {
 protected:
  static Codec codec() {
    if (GetParam() == DType::bf16) return Codec::bf16;
    return GetParam() == DType::fp16 ? Codec::fp16 : Codec::scaled_fp8;
  }

  std::vector<std::byte> all_codes() const {
    std::vector<std::byte> bytes;
    for (uint32_t code = 0; code < table_.code_count(); ++code) {
      bytes.push_back(static_cast<std::byte>(code));
      if (GetParam() != DType::fp8) bytes.push_back(static_cast<std::byte>(code >> 8));
    }
    return bytes;
  }

  std::vector<float> decoded(const std::vector<std::byte>& bytes) const {
    const size_t width = byte_size(GetParam(), 1);
    std::vector<float> values;
    for (size_t at = 0; at < bytes.size(); at += width) {
      const uint32_t high = width == 2 ? std::to_integer<uint32_t>(bytes[at + 1]) : 0;
      values.push_back(table_.decode(std::to_integer<uint32_t>(bytes[at]) + 256 * high));
    }
    return values;
  }

  template <class Round>
  std::vector<float> rounded(Round round) const {
    std::vector<float> values = points_;
    for (size_t i = 0; i < values.size(); ++i) values[i] = round(values[i], i);
    return values;
  }

  std::vector<float> nearest() const {
    return rounded([&](float value, size_t) { return table_.nearest(value); });
  }

  FormatTable table_{GetParam()};
  std::vector<float> points_ = table_.boundaries();
};

TEST(FormatTable, HasThePublishedLandmarks) {
  EXPECT_EQ(FormatTable(DType::fp8).decode(0x7E), 448);
  EXPECT_EQ(FormatTable(DType::fp8).decode(0x81), -0x1p-9F);
  EXPECT_TRUE(std::isnan(FormatTable(DType::fp8).decode(0x7F)));
  EXPECT_EQ(FormatTable(DType::fp16).decode(0x7BFF), 65504);
  EXPECT_EQ(FormatTable(DType::fp16).nearest(65519.996F), 65504);
  EXPECT_TRUE(std::isinf(FormatTable(DType::fp16).nearest(65520)));
  EXPECT_EQ(FormatTable(DType::bf16).decode(0x0001), 0x1p-133F);
  EXPECT_EQ(FormatTable(DType::bf16).nearest(1.00390625F), 1);
}

TEST_P(Conversion, ScalarKernelDecodesEveryCode) {
  for (uint32_t code = 0; code < table_.code_count(); ++code) {
    ASSERT_EQ(bits_by_class(kernels::decode(codec(), code)), bits_by_class(table_.decode(code)))
        << code;
  }
}

TEST_P(Conversion, ScalarKernelRoundsEveryBoundary) {
  const auto encode = [&](float value, size_t) {
    return table_.decode(kernels::encode_nearest(codec(), value));
  };
  EXPECT_EQ(first_difference(rounded(encode), nearest()), -1);
}

TEST_P(Conversion, ScalarKernelRoundsStochasticallyAtTheExactThreshold) {
  for (const uint32_t draw : {0x0U, 0x1U, 0x7FFFU, 0x8000U, 0x8001U, 0xFFF0U, 0xFFF8U, 0xFFFFU}) {
    for (const float value : points_) {
      ASSERT_EQ(bits_by_class(table_.decode(kernels::encode_stochastic(codec(), value, draw))),
                bits_by_class(table_.stochastic(value, draw)))
          << value << " with draw " << draw;
    }
  }
}

TEST_P(Conversion, EveryInstructionSetDecodesEveryCodeAndRoundsEveryBoundary) {
  const std::vector<std::byte> codes = all_codes();
  const std::vector<float> expected = nearest();
  for (const kernels::cpu::KernelSet& set : kernels::cpu::kernel_sets()) {
    std::vector<float> values(table_.code_count());
    set.widen(codec(), codes.data(), std::ssize(values), 1, values.data());
    EXPECT_EQ(first_difference(values, decoded(codes)), -1) << set.isa;
    std::vector<std::byte> narrowed(byte_size(GetParam(), std::ssize(points_)));
    set.narrow(codec(), points_.data(), std::ssize(points_), 1, narrowed.data());
    EXPECT_EQ(first_difference(decoded(narrowed), expected), -1) << set.isa;
  }
}

TEST_P(Conversion, ReferenceRoundsEveryBoundary) {
  std::vector<float> values = points_;
  reference::round_nearest(GetParam(), values);
  EXPECT_EQ(first_difference(values, nearest()), -1);

  values = points_;
  reference::round_ties_away(GetParam(), values);
  EXPECT_EQ(first_difference(values, rounded([&](float value, size_t) {
                               return table_.stochastic(value, 0x8000);
                             })),
            -1);

  const reference::RandomStream stream(1, reference::Purpose::first_moment_rounding, 2, 3);
  values = points_;
  reference::round_stochastic(GetParam(), stream, 0, values);
  std::vector<uint16_t> draws(values.size());
  stream.fill_draws(0, draws);
  const auto by_draw = [&](float value, size_t i) { return table_.stochastic(value, draws[i]); };
  EXPECT_EQ(first_difference(values, rounded(by_draw)), -1);
}

TEST_P(Conversion, StochasticRoundingIsUnbiased) {
  const float spacing = std::ldexp(1.0F, -traits(GetParam()).mantissa_bits);
  std::vector<float> values(1 << 16, 1 + spacing / 8);
  reference::round_stochastic(GetParam(), {7, reference::Purpose::weight_rounding, 0, 1}, 0,
                              values);
  // Binomial with p = 1/8: the deviation is 85.
  EXPECT_NEAR(static_cast<double>(std::count(values.begin(), values.end(), 1 + spacing)), 8192,
              4 * 85);
}

INSTANTIATE_TEST_SUITE_P(Formats, Conversion, testing::Values(DType::bf16, DType::fp16, DType::fp8),
                         [](const auto& test) { return std::string(traits(test.param).name); });

class FileConversion : public Conversion {};

TEST_P(FileConversion, MovesEveryCodeExactly) {
  const std::vector<std::byte> codes = all_codes();
  std::vector<float> values(table_.code_count());
  unpack(GetParam(), codes.data(), values);
  EXPECT_EQ(first_difference(values, decoded(codes)), -1);
  std::vector<std::byte> packed(codes.size());
  pack_exact(GetParam(), values, packed.data());
  EXPECT_EQ(first_difference(decoded(packed), values), -1);
}

INSTANTIATE_TEST_SUITE_P(Formats, FileConversion, testing::Values(DType::bf16, DType::fp16),
                         [](const auto& test) { return std::string(traits(test.param).name); });

TEST(Remainder, LosesNothingAndRoundsTiesAway) {
  const FormatTable bf16(DType::bf16);
  for (const float value : bf16.boundaries()) {
    const kernels::SplitMaster split = kernels::split_master(Codec::remainder, value);
    ASSERT_EQ(bits_by_class(kernels::join_master(Codec::remainder, split)), bits_by_class(value));
    ASSERT_EQ(bits_by_class(bf16.decode(split.param)),
              bits_by_class(bf16.stochastic(value, 0x8000)))
        << value;
  }
}

TEST(Kahan, IsTwoNearestRoundingsWithinTheErrorOfItsSpec) {
  const FormatTable bf16(DType::bf16);
  const FormatSpec& spec = traits(DType::kahan);
  std::vector<float> values = bf16.boundaries();
  // Every error of the parameter in one of its spacings.
  for (uint32_t low = 0; low <= 0xFFFF; ++low)
    values.push_back(kernels::float_of(0x3F800000 + low));
  for (const float value : values) {
    const kernels::SplitMaster split = kernels::split_master(Codec::kahan, value);
    const float param = bf16.nearest(value);
    const float joined = kernels::join_master(Codec::kahan, split);
    ASSERT_EQ(bits_by_class(bf16.decode(split.param)), bits_by_class(param)) << value;
    ASSERT_EQ(bf16.decode(split.rest), std::isfinite(param) ? bf16.nearest(value - param) : 0);
    ASSERT_EQ(bits_by_class(joined), bits_by_class(reference::nearest(DType::kahan, value)));
    if (!std::isfinite(param)) continue;
    const double binade =
        std::max(reference::binade(std::fabs(value)), std::ldexp(1.0, spec.min_exponent));
    ASSERT_LE(std::fabs(double{joined} - value), std::ldexp(binade, -spec.mantissa_bits - 1));
  }
}

TEST(Scale, StaysFiniteForZeroTinyAndHugeBlocks) {
  for (const Codec codec : {Codec::scaled_fp16, Codec::scaled_fp8}) {
    for (const float amax : {0.0F, 0x1p-149F, 0x1p-126F, 1.0F, 0x1.fep127F}) {
      const kernels::Scale scale = kernels::scale_for(codec, kernels::bits_of(amax));
      const float back =
          kernels::decode(codec, kernels::encode_nearest(codec, amax * scale.encode)) *
          scale.decode;
      EXPECT_NEAR(back, amax, amax * 0x1p-20 + 0x1p-135) << amax;
    }
  }
}

TEST(Scale, OfAnySizeGivesTheScalarKernelsFp8OnEveryInstructionSet) {
  constexpr kernels::Codec kFp8 = kernels::Codec::scaled_fp8;
  std::vector<uint8_t> codes(256);
  std::iota(codes.begin(), codes.end(), 0);
  for (const kernels::cpu::KernelSet& set : kernels::cpu::kernel_sets()) {
    for (int exponent = -127; exponent <= 127; ++exponent) {
      const float scale = std::ldexp(1.2345679F, exponent);
      std::vector<float> values(codes.size());
      std::vector<float> expected;
      expected.reserve(codes.size());
      set.widen(kFp8, codes.data(), 256, scale, values.data());
      for (const uint8_t code : codes) expected.push_back(kernels::decode(kFp8, code) * scale);
      ASSERT_EQ(first_difference(values, expected), -1) << set.isa << exponent;

      // Midway between codes, where the last bit of the product decides.
      for (size_t i = 0; i < 255; ++i)
        values[i] = (kernels::decode(kFp8, i) + kernels::decode(kFp8, i + 1)) / 2 / scale;
      std::vector<uint8_t> narrowed(codes.size());
      set.narrow(kFp8, values.data(), 256, scale, narrowed.data());
      for (size_t i = 0; i < 256; ++i) {
        expected[i] = kernels::decode(kFp8, kernels::encode_nearest(kFp8, values[i] * scale));
        values[i] = kernels::decode(kFp8, narrowed[i]);
      }
      ASSERT_EQ(first_difference(values, expected), -1) << set.isa << exponent;
    }
  }
}

}  // namespace
}  // namespace optbench::test
