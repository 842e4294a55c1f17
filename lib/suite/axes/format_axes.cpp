// The axes that say how values are stored.
#include "lib/suite/axes/axis_sections.h"
#include "lib/suite/axes/domains.h"

namespace optbench::suite {
namespace {

bool with_delayed(const CaseConfig& c) { return c.precision.fp8.scaling == Fp8Scaling::delayed; }

Domain moment_domain(Setter<DType> set) {
  return choice_domain<DType>({{"fp32", DType::fp32},
                               {"bf16", DType::bf16},
                               {"fp16", DType::fp16},
                               {"fp8", DType::fp8},
                               {"8bit", DType::codebook}},
                              std::move(set), {{"8-bit", "8bit"}, {"codebook", "8bit"}});
}

}  // namespace

std::vector<Axis> format_axes() {
  Domain blocks = choice_domain<int>(
      {{"tensor", kPerTensor}, {"32", 32}, {"64", 64}, {"128", 128}, {"256", 256}},
      STORE_IN(precision.state.block));
  blocks.type = ValueType::number;
  return {
      {"params_dtype", "param", "bf16",
       "dtype of the model's weights; fp32 weights have no separate master",
       dtype_domain({DType::bf16, DType::fp32, DType::fp16}, STORE_IN(precision.param))},
      {"main_params_dtype", "master", "fp32",
       "format of the master weights; fp16 is scaled, remainder keeps the 16 bits that a bf16 "
       "weight lacks, and kahan keeps a bf16 compensation",
       choice_domain<MasterFormat>({{"fp32", MasterFormat::fp32},
                                    {"fp16", MasterFormat::fp16},
                                    {"remainder", MasterFormat::remainder},
                                    {"kahan", MasterFormat::kahan},
                                    {"none", MasterFormat::none}},
                                   STORE_IN(precision.state.master))},
      {"main_grads_dtype", "grad", "fp32", "dtype of the gradients",
       dtype_domain({DType::fp32, DType::bf16, DType::fp16}, STORE_IN(precision.grad))},
      {"moment_dtype",
       "",
       "",
       "format of both moments",
       moment_domain(nullptr),
       nullptr,
       {},
       {"exp_avg_dtype", "exp_avg_sq_dtype"}},
      {"exp_avg_dtype", "m", "fp32",
       "format of the first moment; also of SGD's buffer; fp16, fp8 and 8bit are scaled",
       moment_domain(STORE_IN(precision.state.exp_avg))},
      {"exp_avg_sq_dtype", "v", "fp32",
       "format of the second moment; fp16, fp8 and 8bit are scaled",
       moment_domain(STORE_IN(precision.state.exp_avg_sq))},
      {"state_block", "block", "tensor",
       "elements that share a scale; it applies to scaled state, and with 8bit, tensor means 256",
       blocks},
      {"rounding", "rounding", "nearest",
       "how narrow state is rounded; it applies to moments, fp16 masters and weights with no "
       "master",
       choice_domain<Rounding>(
           {{"nearest", Rounding::nearest}, {"stochastic", Rounding::stochastic}},
           STORE_IN(precision.state.rounding))},
      {"fp32_state", "in_fp32", "none",
       "tensors whose state stays in fp32; that is their moments and their master",
       patterns_domain(STORE_IN(fp32_state))},
      {"fp32_vectors", "vectors_fp32", "false",
       "keep the state of vectors in fp32; those are norms, biases and all other tensors of one "
       "dimension",
       boolean_domain(STORE_IN(fp32_vectors))},
  };
}

std::vector<Axis> fp8_axes() {
  return {
      {"fp8_recipe", "recipe", "none", "how FP8 operands and parameters are scaled",
       choice_domain<Fp8Scaling>({{"none", Fp8Scaling::none},
                                  {"delayed", Fp8Scaling::delayed},
                                  {"tensorwise", Fp8Scaling::tensorwise},
                                  {"blockwise", Fp8Scaling::blockwise},
                                  {"mxfp8", Fp8Scaling::mxfp8}},
                                 STORE_IN(precision.fp8.scaling)),
       [](const CaseConfig& c) { return c.fp8_param_gather || !c.grads; }},
      {"fp8_param_gather", "gather", "false", "keep the linear layers' weights in FP8",
       boolean_domain(STORE_IN(fp8_param_gather))},
      {"fp8_format", "format", "e4m3",
       "the FP8 formats of operands; hybrid has gradients in E5M2, under --grads backprop",
       choice_domain<bool>({{"e4m3", false}, {"hybrid", true}}, STORE_IN(precision.fp8.hybrid)),
       [](const CaseConfig& c) { return c.precision.fp8.scaling != Fp8Scaling::none && !c.grads; }},
      {"fp8_margin", "margin", "0", "powers of two that a delayed FP8 scale leaves spare",
       count_domain(0, 64, STORE_IN(precision.fp8.margin)), &with_delayed},
      {"fp8_amax_history_len", "history", "1", "how many past maxima a delayed FP8 scale remembers",
       count_domain(1, 65536, STORE_IN(precision.fp8.history_length)), &with_delayed},
      {"fp8_amax_compute_algo", "algo", "most_recent",
       "which of its remembered maxima a delayed FP8 scale uses",
       choice_domain<bool>({{"most_recent", true}, {"max", false}},
                           STORE_IN(precision.fp8.most_recent)),
       &with_delayed},
      {"fp8_weight_block", "tile", "128x128",
       "the part of a weight that one blockwise FP8 scale covers",
       choice_domain<bool>({{"128x128", true}, {"1x128", false}},
                           STORE_IN(precision.fp8.square_blocks)),
       [](const CaseConfig& c) { return c.precision.fp8.scaling == Fp8Scaling::blockwise; }},
  };
}

}  // namespace optbench::suite
