#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cmath>
#include <limits>

#include "lib/core/group_json.h"
#include "lib/core/precision.h"
#include "lib/step/declared_formats.h"
#include "tests/support/refusal.h"

namespace optbench::test {
namespace {

TEST(RuleSpecs, EachGroupSurvivesItsJson) {
  for (const Algorithm algorithm : kAlgorithms) {
    for (const FieldSpec& field : rule_of(algorithm).fields) {
      Hyperparameters values = defaults_of(algorithm);
      const double other = field.fallback + (field.fallback == 0 ? 1 : -1);
      field.set(values, field.is_continuous() ? 0.375 : other);
      EXPECT_NE(values, defaults_of(algorithm)) << field.axis;
      EXPECT_EQ(hyperparameters_from(to_json(values), kAlgorithms.back()), values) << field.axis;
    }
  }
}

TEST(RuleSpecs, EachNumberIsHeldToItsRange) {
  for (const Algorithm algorithm : kAlgorithms) {
    for (const FieldSpec& field : rule_of(algorithm).fields) {
      if (field.range == FieldSpec::Range::flag) continue;
      Hyperparameters values = defaults_of(algorithm);
      field.set(values, field.range == FieldSpec::Range::fraction ? 1 : -1);
      if (field.range == FieldSpec::Range::real) field.set(values, NAN);
      EXPECT_THAT(refusal([&] { validate(values); }), testing::StartsWith(field.name));
    }
  }
}

TEST(RuleSpecs, AMomentMayHaveOneValueForEachRowOrColumnOfEachMatrix) {
  const SlotSpec rows{.beta = "", .kept_if = "", .span = SlotSpec::Span::rows};
  const SlotSpec columns{.beta = "", .kept_if = "", .span = SlotSpec::Span::columns};
  const Shape weight{2, 3, 4};
  EXPECT_EQ(rows.shape_for(weight), (Shape{2, 3, 1}));
  EXPECT_EQ(columns.shape_for(weight), (Shape{2, 1, 4}));
  const int64_t element = (1 * 3 + 2) * 4 + 3;  // [1, 2, 3]
  EXPECT_EQ(rows.index_for(weight, element), 1 * 3 + 2);
  EXPECT_EQ(columns.index_for(weight, element), 1 * 4 + 3);
  EXPECT_EQ(rows.shape_for({5}), Shape{5});
}

TEST(FormatSpecs, AreInTheOrderOfTheirEnumAndExact) {
  EXPECT_EQ(traits(DType::fp32).max, std::numeric_limits<float>::max());
  EXPECT_EQ(traits(DType::bf16).max, 0x1.fep127);
  EXPECT_EQ(dtype_spelt("torch.float16"), DType::fp16);
  EXPECT_EQ(dtype_spelt("E4M3"), DType::fp8);
  EXPECT_EQ(traits(DType::codebook).grid, FormatSpec::Grid::codebook);
}

TEST(FormatSpecs, ACodebookIsNoOtherFormatAndEqualsOnlyTheSameCodes) {
  const auto declared = [](const Json& entry) {
    subject::TensorRecord tensor;
    subject::declare_slot(Slot::exp_avg, DType::fp32, entry, tensor);
    return tensor.storage.format(Slot::exp_avg);
  };
  const auto book = [&](double least) {
    return declared({{"dtype", "codebook"}, {"block", 256}, {"codes", {least, 0, 1}}});
  };
  EXPECT_EQ(book(-1).name(), "codebook");
  EXPECT_EQ(book(-1), book(-1));
  EXPECT_NE(book(-1), book(-0.5));
  EXPECT_NE(book(-1), declared({{"dtype", "fp8"}, {"block", 256}}));
}

TEST(FormatSpecs, ACodebookBringsItsBlockAndTakesItsSignFromTheMoment) {
  const Storage storage =
      storage_of({.state = {MasterFormat::fp16, DType::codebook, DType::codebook}});
  for (const Slot slot : {Slot::master, Slot::exp_avg, Slot::exp_avg_sq})
    EXPECT_EQ(storage.format(slot).block, 256);
  EXPECT_TRUE(storage.format(Slot::exp_avg).codebook->is_signed());
  EXPECT_FALSE(storage.format(Slot::exp_avg_sq).codebook->is_signed());
  EXPECT_EQ(
      storage_of({.state = {.exp_avg = DType::codebook, .block = 32}}).format(Slot::exp_avg).block,
      32);
}

TEST(FormatSpecs, ACodebookOrKahanCompensationIsRefusedWhereItIsNotBuilt) {
  const auto refused = [](const Precision& precision) {
    return refusal([&] { storage_of(precision); });
  };
  StateFormats stochastic{.exp_avg = DType::codebook, .rounding = Rounding::stochastic};
  EXPECT_THAT(refused({.state = stochastic}), testing::HasSubstr("only to nearest"));
  stochastic.master = MasterFormat::none;
  const Storage masterless = storage_of({.state = stochastic});
  EXPECT_EQ(masterless.format(Slot::param).rounding, Rounding::stochastic);
  EXPECT_EQ(masterless.format(Slot::exp_avg).rounding, Rounding::nearest);
  EXPECT_THAT(refused({.param = DType::fp16, .state = {MasterFormat::kahan}}),
              testing::HasSubstr("needs bf16"));
  EXPECT_THAT(refused({.state = {.exp_avg = DType::kahan}}),
              testing::HasSubstr("not for a moment"));
  EXPECT_THAT(refused({.param = DType::codebook, .state = {}}),
              testing::HasSubstr("parameters must be"));
}

}  // namespace
}  // namespace optbench::test
