#include <fmt/format.h>
#include <fmt/ranges.h>

#include "lib/backend/cpu_backend.h"
#include "lib/core/errors.h"
#include "lib/core/text.h"
#include "lib/suite/axis.h"
#include "lib/suite/domains.h"
#include "lib/workload/architectures.h"

namespace optbench::suite {
namespace {

using workload::GradientPattern;
using workload::WeightPattern;

std::vector<Axis> optimizer_axes() {
  return {
      {"optimizer", "optimizer", "adam", "the update rule; adamw is accepted for adam",
       word_domain({"adam"}, [](CaseConfig&, size_t) {}, {{"adamw", "adam"}})},
      {"lr",
       "lr",
       "0.001",
       "learning rate",
       non_negative_domain([](CaseConfig& c, double v) { c.hyperparameters.lr = v; }),
       {"learning_rate"}},
      {"weight_decay", "decay", "0.01", "weight decay; biases and norms get none",
       non_negative_domain([](CaseConfig& c, double v) { c.hyperparameters.weight_decay = v; })},
      {"decoupled_weight_decay", "decoupled", "true", "AdamW; false adds the decay to the gradient",
       boolean_domain([](CaseConfig& c, bool v) { c.hyperparameters.decoupled_weight_decay = v; })},
      {"clip_grad", "clip", "1", "largest global gradient norm; 0 is off",
       non_negative_domain([](CaseConfig& c, double v) { c.clip_grad = v; })},
      {"adam_beta1", "beta1", "0.9", "decay rate of the first moment",
       fraction_domain([](CaseConfig& c, double v) { c.hyperparameters.beta1 = v; })},
      {"adam_beta2", "beta2", "0.999", "decay rate of the second moment",
       fraction_domain([](CaseConfig& c, double v) { c.hyperparameters.beta2 = v; })},
      {"adam_eps", "eps", "1e-08", "added to the denominator",
       non_negative_domain([](CaseConfig& c, double v) { c.hyperparameters.eps = v; })},
  };
}

std::vector<Axis> format_axes() {
  const std::vector moments{DType::fp32, DType::bf16, DType::fp16, DType::fp8};
  Domain blocks = choice_domain<int>(
      {{"tensor", kPerTensor}, {"32", 32}, {"64", 64}, {"128", 128}, {"256", 256}},
      [](CaseConfig& c, int v) { c.precision.state.block = v; });
  blocks.type = ValueType::number;
  return {
      {"params_dtype", "param", "bf16", "the model's weights; fp32 has no separate master",
       dtype_domain({DType::bf16, DType::fp32, DType::fp16},
                    [](CaseConfig& c, DType v) { c.precision.param = v; })},
      {"main_params_dtype", "master", "fp32", "the master weights; fp16 is scaled",
       choice_domain<MasterFormat>(
           {{"fp32", MasterFormat::fp32},
            {"fp16", MasterFormat::fp16},
            {"remainder", MasterFormat::remainder},
            {"none", MasterFormat::none}},
           [](CaseConfig& c, MasterFormat v) { c.precision.state.master = v; }, dtype_spellings())},
      {"main_grads_dtype", "grad", "fp32", "the gradients",
       dtype_domain({DType::fp32, DType::bf16, DType::fp16},
                    [](CaseConfig& c, DType v) { c.precision.grad = v; })},
      {"moment_dtype",
       "",
       "",
       "sets both moments",
       dtype_domain(moments, nullptr),
       {},
       {"exp_avg_dtype", "exp_avg_sq_dtype"}},
      {"exp_avg_dtype", "m", "fp32", "the first moment; fp16 and fp8 are scaled",
       dtype_domain(moments, [](CaseConfig& c, DType v) { c.precision.state.exp_avg = v; })},
      {"exp_avg_sq_dtype", "v", "fp32", "the second moment; fp16 and fp8 are scaled",
       dtype_domain(moments, [](CaseConfig& c, DType v) { c.precision.state.exp_avg_sq = v; })},
      {"state_block", "block", "tensor", "elements that share a scale", blocks},
      {"rounding", "rounding", "nearest", "of moments, fp16 masters and weights with no master",
       choice_domain<Rounding>(
           {{"nearest", Rounding::nearest}, {"stochastic", Rounding::stochastic}},
           [](CaseConfig& c, Rounding v) { c.precision.state.rounding = v; })},
  };
}

Domain model_domain() {
  const std::string description = fmt::format(
      "{}; shapes (278011, 100x100, 7+1000*3x5); a config.json; safetensors; a model folder",
      fmt::join(workload::built_in_model_names(), ", "));
  const auto canonical = [description](const std::string& text) {
    if (text.empty() || text.find('\0') != std::string::npos) {
      throw InputError(
          fmt::format("{} names no model; the choices are {}", quote(text), description));
    }
    return workload::is_literal_model(text) ? lowercase(text) : text;
  };
  return {ValueType::text, description, canonical,
          [](CaseConfig& c, const std::string& v) { c.model = v; }};
}

std::vector<Axis> workload_axes() {
  return {
      {"model", "model", "tiny", "the tensors, and their weights if it has any", model_domain()},
      {"layers", "layers", "all", "keeps the model's first layers",
       count_domain(
           1, workload::kMaxTensors,
           [](CaseConfig& c, uint64_t v) { c.layers = static_cast<int64_t>(v); }, "all")},
      {"weights", "weights", "model", "edge mixes in zero, tiny, huge and non-finite weights",
       choice_domain<WeightPattern>(
           {{"model", WeightPattern::model}, {"edge", WeightPattern::edge}},
           [](CaseConfig& c, WeightPattern v) { c.weights = v; })},
      {"grads", "grads", "gaussian", "the gradient pattern",
       choice_domain<GradientPattern>({{"gaussian", GradientPattern::gaussian},
                                       {"uniform", GradientPattern::uniform},
                                       {"wide", GradientPattern::wide},
                                       {"decaying", GradientPattern::decaying},
                                       {"sparse", GradientPattern::sparse},
                                       {"spiky", GradientPattern::spiky},
                                       {"noise", GradientPattern::noise},
                                       {"zeros", GradientPattern::zeros},
                                       {"subnormal", GradientPattern::subnormal},
                                       {"ties", GradientPattern::ties},
                                       {"huge", GradientPattern::huge},
                                       {"nonfinite", GradientPattern::nonfinite}},
                                      [](CaseConfig& c, GradientPattern v) { c.grads = v; })},
      {"steps", "steps", "auto", "auto is long enough for drift to show",
       count_domain(
           1, 1'000'000'000, [](CaseConfig& c, uint64_t v) { c.steps = static_cast<int64_t>(v); },
           "auto")},
      {"seed", "seed", "0", "of weights, gradients and stochastic rounding",
       count_domain(0, UINT64_MAX, [](CaseConfig& c, uint64_t v) { c.seed = v; })},
      {"view_offset", "offset", "0",
       "elements by which parameters and gradients miss their alignment",
       count_domain(0, 63, [](CaseConfig& c, uint64_t v) { c.view_offset = static_cast<int>(v); })},
  };
}

Domain isa_domain() {
  std::vector<std::string> names = backend::cpu_isas();
  names.insert(names.begin(), "best");
  Domain domain = word_domain(
      names, [names](CaseConfig& c, size_t index) { c.isa = index == 0 ? "" : names[index]; });
  domain.description = "best, or one that optbench info lists";
  return domain;
}

std::vector<Axis> harness_axes() {
  return {
      {"checks", "checks", "all", "the checks to run; this list does not multiply",
       subset_domain(verify::check_names(),
                     [](CaseConfig& c, const std::vector<std::string>& v) {
                       c.checks.names = {v.begin(), v.end()};
                     })},
      {"max_drift", "limit", "0.05", "the update error that drift allows",
       non_negative_domain([](CaseConfig& c, double v) { c.checks.max_drift = v; })},
      {"low_memory", "low_memory", "false",
       "replay the reference instead of keeping its state; no fp32 or drift check",
       boolean_domain([](CaseConfig& c, bool v) { c.low_memory = v; })},
      {"backend", "backend", "auto", "auto takes a GPU if it can use one",
       choice_domain<std::string>({{"auto", "auto"}, {"cpu", "cpu"}, {"cuda", "cuda"}},
                                  [](CaseConfig& c, std::string v) { c.backend = std::move(v); })},
      {"threads", "threads", "all", "for the CPU kernels and the checks",
       count_domain(
           1, 1024, [](CaseConfig& c, uint64_t v) { c.threads = static_cast<int>(v); }, "all")},
      {"isa", "isa", "best", "the CPU kernels' instruction set", isa_domain()},
  };
}

}  // namespace

const std::vector<Axis>& axes() {
  static const std::vector<Axis> table = [] {
    std::vector<Axis> all;
    for (const std::vector<Axis>& part :
         {optimizer_axes(), format_axes(), workload_axes(), harness_axes()}) {
      all.insert(all.end(), part.begin(), part.end());
    }
    return all;
  }();
  return table;
}

}  // namespace optbench::suite
