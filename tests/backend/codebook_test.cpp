// The 8-bit codebook against torchao's own codes, which tests/cli/pytorch/torchao_codes.py saved.
#include "kernels/codebook.h"

#include <gmock/gmock.h>

#include <limits>

#include "kernels/cpu/kernel_set.h"
#include "lib/core/io/safetensors.h"
#include "lib/reference/rounding.h"
#include "lib/verify/bounds/storage_bound.h"
#include "tests/backend/targets.h"
#include "tests/support/device_model.h"
#include "tests/support/format_table.h"

namespace optbench::test {
namespace {

class CodebookOf : public testing::TestWithParam<Slot> {
 protected:
  static bool is_signed() { return GetParam() == Slot::exp_avg; }

  static kernels::Codec codec() {
    return is_signed() ? kernels::Codec::signed_codebook : kernels::Codec::unsigned_codebook;
  }

  template <class T>
  static std::vector<T> torchaos(const std::string& array) {
    const SafetensorsReader file(OPTBENCH_TEST_DATA "/torchao-8bit.safetensors");
    const StoredTensor& tensor = file.tensors().at(std::string(name_of(GetParam())) + "." + array);
    std::vector<T> values(tensor.bytes / sizeof(T));
    file.read_bytes(tensor, 0, std::as_writable_bytes(std::span(values)));
    return values;
  }

  static SlotFormat format(int block) {
    return {.dtype = DType::codebook,
            .scaled = true,
            .block = block,
            .codebook = dynamic_codebook(is_signed())};
  }

  static std::vector<float> stored_by_reference(std::vector<float> values, int block) {
    reference::store(format(block), reference::RandomStream(0, {}, 0, 0), 0, 0, values);
    return values;
  }
};

TEST_P(CodebookOf, BothTablesAndTheReferenceAreTorchaos) {
  const std::vector<float> table = torchaos<float>("table");
  EXPECT_EQ(dynamic_codebook(is_signed())->codes, table);
  EXPECT_THAT(kernels::code_table(codec()).value, testing::ElementsAreArray(table));
  EXPECT_EQ(first_difference(stored_by_reference(torchaos<float>("input"), kCodebookBlock),
                             torchaos<float>("output")),
            -1);
}

// With beta1 0, the update kernel stores the gradient as the first moment. No gradient has each
// wanted square, so the second moment is written, and the next test has its vector code.
TEST_P(CodebookOf, TheSavedCodesAndScalesAreTorchaos) {
  const std::vector<float> input = torchaos<float>("input");
  const std::string key(name_of(GetParam()));
  for (const Target& target : targets()) {
    const std::shared_ptr<backend::Backend> backend = target.make();
    if (!backend) continue;
    DeviceModel model(backend);
    model.add(std::vector<float>(input.size()), input);
    optim::Optimizer optimizer = model.optimizer(
        {.beta1 = 0}, {.formats = {.exp_avg = DType::codebook, .exp_avg_sq = DType::codebook},
                       .step = {.skip_non_finite = false}});
    optimizer.step();
    if (!is_signed()) optimizer.write_state(0, GetParam(), input);
    const optim::StateDict state = optimizer.state_dict();
    EXPECT_EQ(state.arrays.at(key + "/p0").dtype, "U8");
    EXPECT_EQ(state.arrays.at(key + "/p0").bytes, torchaos<std::byte>("codes")) << target.name;
    EXPECT_EQ(state.arrays.at(key + ".scales/p0").bytes, torchaos<std::byte>("scales"));
    EXPECT_EQ(first_difference(state_of(optimizer, 0, GetParam()), torchaos<float>("output")), -1);
  }
}

// A code never falls as the value rises. So one that is right at both ends of each bucket, and on
// both sides of each tie, is right for every float.
TEST_P(CodebookOf, EachKernelHasTheReferencesCodeAtEveryEdge) {
  constexpr float kInfinity = std::numeric_limits<float>::infinity();
  std::vector<float> values = torchaos<float>("input");
  values.resize(5 * kCodebookBlock);
  values.insert(values.end(), {0, 0x1p-149F, 1, kInfinity, std::nanf("")});
  for (uint32_t bits = kernels::bits_of(0x1p-25F); bits < kernels::bits_of(1); bits += 1 << 16)
    values.insert(values.end(), {kernels::float_of(bits), kernels::float_of(bits + 0xFFFF)});
  for (size_t i = values.size(); i-- > 0;) values.push_back(-values[i]);
  const int64_t count = std::ssize(values);
  const std::vector<float> expected = stored_by_reference(values, static_cast<int>(count));

  const kernels::CodeTable& table = kernels::code_table(codec());
  std::vector<float> actual(values.size());
  for (size_t i = 0; i < values.size(); ++i)
    actual[i] = value_of_code(table, nearest_code(table, values[i], 1), 1);
  EXPECT_EQ(first_difference(actual, expected), -1);
  for (const kernels::cpu::KernelSet& set : kernels::cpu::kernel_sets()) {
    std::vector<uint8_t> codes(values.size());
    set.narrow(codec(), values.data(), count, 1, codes.data());
    set.widen(codec(), codes.data(), count, 1, actual.data());
    EXPECT_EQ(first_difference(actual, expected), -1) << set.isa;
  }
}

TEST_P(CodebookOf, TheBoundOnRescalingIsNearTheWorstErrorOfAnyScale) {
  for (const float magnitude : {1e-7F, 2e-5F, 0.004F, 0.2F, 0.9F}) {
    const float value = is_signed() ? -magnitude : magnitude;
    double worst = 0;
    for (int step = 0; step <= 1000; ++step) {
      const float scale = std::pow(magnitude, static_cast<float>(step) / 1000);
      worst = std::max(worst, std::fabs(double{stored_by_reference({value, scale}, 2)[0]} - value));
    }
    const double bound = verify::rescaling_bound(format(2), value, 1);
    EXPECT_LE(worst, bound) << value;
    EXPECT_GT(worst, bound / 3) << value;
  }
}

INSTANTIATE_TEST_SUITE_P(Moments, CodebookOf, testing::Values(Slot::exp_avg, Slot::exp_avg_sq),
                         [](const auto& test) { return std::string(name_of(test.param)); });

}  // namespace
}  // namespace optbench::test
