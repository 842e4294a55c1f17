// The library against PyTorch and ml_dtypes, from what the scripts in tests/data recorded.
#include <gtest/gtest.h>

#include "lib/backend/cpu_backend.h"
#include "lib/reference/fp8.h"
#include "lib/step/trace/trace_source.h"
#include "lib/verify/verifier.h"
#include "tests/support/device_model.h"
#include "tests/support/format_table.h"

namespace optbench::test {
namespace {

std::filesystem::path data(const std::string& name) {
  return std::filesystem::path(OPTBENCH_TEST_DATA) / name;
}

std::vector<float> floats_of(const SafetensorsReader& file, const std::string& name) {
  std::vector<float> values(static_cast<size_t>(element_count(file.tensors().at(name).shape)));
  file.read_floats(file.tensors().at(name), 0, values);
  return values;
}

class PyTorch : public testing::TestWithParam<std::string> {
 protected:
  static std::filesystem::path folder() { return data("traces/torch-" + GetParam()); }
};

TEST_P(PyTorch, EachOfItsStepsIsWithinTheBound) {
  ThreadPool pool(1);
  const subject::Trace trace(folder());
  subject::TraceSource source(trace, pool);
  const verify::CheckResult result = verify::verify(source, {{"step"}, 0}).checks.at(0);
  EXPECT_EQ(result.status, verify::Status::pass) << result.value;
  EXPECT_GT(result.value, 0.25);
}

// Only the first weights and the gradients come from the trace: the library has its own state,
// counts, norm, clipping and cosine schedule.
TEST_P(PyTorch, TheLibraryFollowsItsWholeRun) {
  const SafetensorsReader first(folder() / subject::trace_file_name(1));
  const subject::TraceFile start(first.path(), 1, 0, {});
  const std::shared_ptr<backend::Backend> cpu = backend::make_cpu_backend();
  DeviceModel model(cpu);
  for (const subject::TensorRecord& tensor : start.tensors) {
    model.add(floats_of(first, "before/param/" + tensor.name),
              floats_of(first, "grad/" + tensor.name));
  }
  optim::Optimizer optimizer(
      cpu, model.parameters(), {{start.header.groups.at(0), 0.005}},
      {.step = {.max_grad_norm = 0.5, .schedule = {.style = LrStyle::cosine, .decay_steps = 8}}});
  int clipped = 0;
  for (const auto& entry : subject::trace_files(folder())) {
    const SafetensorsReader file(entry.second.at(0));
    const subject::StepHeader header = subject::TraceFile(file.path(), entry.first, 0, {}).header;
    optimizer.zero_grad();
    for (size_t index = 0; index < start.tensors.size(); ++index) {
      if (header.steps[index] == 0) continue;
      model.set_gradient(index, floats_of(file, "grad/" + start.tensors[index].name));
      optimizer.set_gradient(index, model.parameters()[index].grad);
    }
    EXPECT_NEAR(optimizer.values_in_force(0).lr, header.groups[0].lr, 1e-15);
    const optim::StepResult result = optimizer.step();
    EXPECT_FLOAT_EQ(result.grad_norm.value(), header.report.grad_norm.value());
    clipped += result.grad_scale < 1 ? 1 : 0;
    for (size_t index = 0; index < start.tensors.size(); ++index) {
      const std::vector<float> theirs = floats_of(file, "after/param/" + start.tensors[index].name);
      const std::vector<float> ours = state_of(optimizer, index, Slot::param);
      // Weights are under 1, and each of the 8 steps may differ by two roundings of one.
      for (size_t i = 0; i < ours.size(); ++i)
        ASSERT_NEAR(ours[i], theirs[i], 16 * 0x1p-25) << entry.first;
    }
  }
  EXPECT_GT(clipped, 0);
  EXPECT_LT(clipped, 8);
  EXPECT_EQ(optimizer.steps_of(1), 7);
}

INSTANTIATE_TEST_SUITE_P(Recipes, PyTorch,
                         testing::Values("amsgrad", "adam-maximize", "sgd-dampened", "sgd-nesterov",
                                         "sgd-plain"));

class MlDtypes : public testing::Test {
 protected:
  static constexpr int64_t kSide = 131;

  std::vector<std::byte> codes(const std::string& name) const {
    std::vector<std::byte> bytes(kSide * kSide);
    file_.read_bytes(file_.tensors().at(name + "/codes"), 0, bytes);
    return bytes;
  }

  std::vector<float> decoded(const std::string& recipe, const std::string& format,
                             BlockShape block) const {
    const std::vector<float> table = floats_of(file_, "values/" + format);
    const std::string name = recipe + "/" + format;
    const std::vector<float> factors = floats_of(file_, name + "/factors");
    std::vector<float> values;
    for (const std::byte code : codes(name)) {
      const int64_t at = std::ssize(values);
      const int64_t index =
          at / kSide / block.rows * ceil_div(kSide, block.columns) + at % kSide / block.columns;
      values.push_back(table.at(std::to_integer<size_t>(code)) *
                       factors.at(static_cast<size_t>(index)));
    }
    return values;
  }

  SafetensorsReader file_{data("fp8-casts.safetensors")};
  std::vector<float> input_ = floats_of(file_, "input");
  std::map<std::string, Fp8Recipe> recipes_{
      {"tensorwise", {Fp8Scaling::tensorwise}},
      {"128x128", {Fp8Scaling::blockwise}},
      {"1x128", {.scaling = Fp8Scaling::blockwise, .square_blocks = false}},
      {"mxfp8", {Fp8Scaling::mxfp8}}};
};

TEST_F(MlDtypes, TheKernelsGiveItsCodesAndScales) {
  for (const std::string& isa : backend::cpu_isas()) {
    for (const auto& [name, recipe] : recipes_) {
      std::vector<std::byte> ours(input_.size());
      std::vector<float> scales(
          static_cast<size_t>(element_count(recipe.scale_shape({kSide, kSide}))));
      optim::Optimizer optimizer(backend::make_cpu_backend({2, isa}),
                                 {{.name = "w",
                                   .shape = {kSide, kSide},
                                   .dtype = DType::fp8,
                                   .data = ours.data(),
                                   .fp8_scales = scales.data()}},
                                 {{}}, {.fp8 = recipe});
      optimizer.write_state(0, Slot::master, input_);
      EXPECT_TRUE(ours == codes(name + "/e4m3")) << isa << " " << name;
      EXPECT_EQ(first_difference(state_of(optimizer, 0, Slot::param),
                                 decoded(name, "e4m3", recipe.block(true))),
                -1);
    }
  }
}

TEST_F(MlDtypes, TheReferenceGivesItsValues) {
  for (const auto& [name, recipe] : recipes_) {
    std::vector<float> values = input_;
    reference::Fp8Quantiser(recipe, reference::Operand::weight, {kSide, kSide}).cast(values);
    EXPECT_EQ(first_difference(values, decoded(name, "e4m3", recipe.block(true))), -1) << name;
  }
  for (const auto& [operand, format] : {std::pair{reference::Operand::gradient, "e5m2"},
                                        {reference::Operand::activation, "e4m3"}}) {
    std::vector<float> values = input_;
    reference::Fp8Quantiser({Fp8Scaling::blockwise, true}, operand, {kSide, kSide}).cast(values);
    EXPECT_EQ(first_difference(values, decoded("1x128", format, {1, 128})), -1) << format;
  }
}

}  // namespace
}  // namespace optbench::test
