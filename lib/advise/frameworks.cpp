// These follow the sources of Megatron Core 0.21, torchao 0.18 and bitsandbytes 0.50.
#include "lib/advise/frameworks.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>

namespace optbench::advise {
namespace {

bool has_only(const Job& job, Algorithm rule) {
  return std::ranges::all_of(job.families,
                             [&](const Family& family) { return family.rule == rule; });
}

// Megatron's narrow formats are those of Transformer Engine's FusedAdam, which rounds to nearest,
// has one scale for a tensor, and stores all tensors alike.
std::string in_megatron(const Job& job, const Candidate& candidate) {
  const suite::AxisValues& formats = candidate.formats;
  const Precision& precision = job.config.precision;
  const std::string& master = formats.at("main_params_dtype");
  const std::string& first = formats.at("exp_avg_dtype");
  const std::string& second = formats.at("exp_avg_sq_dtype");
  if (!has_only(job, Algorithm::adam) || job.config.settings_of(Algorithm::adam).amsgrad ||
      !candidate.in_fp32.empty() || formats.at("rounding") != "nearest" ||
      formats.at("state_block") != "tensor" || first == "8bit" || second == "8bit")
    return "";
  // No flag asks for remainders: the precision-aware optimizer has them wherever it can.
  const bool has_remainders =
      precision.param == DType::bf16 && !job.config.fp8_param_gather &&
      (precision.fp8.scaling == Fp8Scaling::none || precision.fp8.scaling == Fp8Scaling::delayed);
  if (master == "fp32" && candidate.is_lossless()) return "its defaults";
  if (master != "fp16" && master != (has_remainders ? "remainder" : "fp32")) return "";
  std::string flags = "--use-distributed-optimizer --use-precision-aware-optimizer";
  if (master == "fp16") flags += " --main-params-dtype fp16";
  if (first != "fp32") flags += " --exp-avg-dtype " + first;
  if (second != "fp32") flags += " --exp-avg-sq-dtype " + second;
  return flags;
}

// Both packages have 8-bit moments in blocks of 256, and no master. A tensor that is kept in fp32
// has one, unless its weight is fp32 itself.
bool is_plain_8bit(const Job& job, const Candidate& candidate) {
  const Storage storage = job.config_with(candidate.formats).usual_storage();
  const auto is_codes = [&](Slot slot) {
    return !storage.has(slot) ||
           (storage.format(slot).dtype == DType::codebook && storage.format(slot).block == kBlock);
  };
  return candidate.has_lossy_moments && std::ranges::all_of(kMoments, is_codes) &&
         !storage.has(Slot::master) && (candidate.in_fp32.empty() || !candidate.has_lossy_weights);
}

std::string adam_class(const Job& job) {
  return job.config.settings_of(Algorithm::adam).decoupled_weight_decay ? "AdamW" : "Adam";
}

std::string labels_in_fp32(const Job& job, const Candidate& candidate) {
  std::vector<std::string> labels;
  labels.reserve(candidate.in_fp32.size());
  for (const size_t index : candidate.in_fp32) labels.push_back(job.families[index].label);
  return fmt::format("{}", fmt::join(labels, ", "));
}

// AdamWFp8 is not offered: its scales stop at 1e-12, so it is not the FP8 that the trials judge.
std::string in_torchao(const Job& job, const Candidate& candidate) {
  if (!has_only(job, Algorithm::adam) || !is_plain_8bit(job, candidate)) return "";
  // It leaves a small or ragged tensor's moments in the weight's dtype, which no trial has judged.
  const auto is_left_out = [](const workload::TensorSpec& tensor) {
    return element_count(tensor.shape) < 4096 || element_count(tensor.shape) % kBlock != 0;
  };
  const bool is_stochastic = candidate.formats.at("rounding") == "stochastic";
  if (candidate.has_lossy_weights && (job.config.precision.param != DType::bf16 ||
                                      std::ranges::any_of(job.evidence.model.tensors, is_left_out)))
    return "";
  std::string text = fmt::format("torchao.optim.{}8bit(...{})", adam_class(job),
                                 is_stochastic ? ", bf16_stochastic_round=True" : "");
  if (candidate.in_fp32.empty()) return text;
  return fmt::format("{}, and a torch.optim.{} for {}", text, adam_class(job),
                     labels_in_fp32(job, candidate));
}

std::string in_bitsandbytes(const Job& job, const Candidate& candidate) {
  const bool is_adam =
      has_only(job, Algorithm::adam) && !job.config.settings_of(Algorithm::adam).amsgrad;
  if ((!is_adam && !has_only(job, Algorithm::lion)) || !is_plain_8bit(job, candidate) ||
      candidate.formats.at("rounding") != "nearest")
    return "";
  std::string text =
      fmt::format("bitsandbytes.optim.{}8bit(...)", is_adam ? adam_class(job) : "Lion");
  if (candidate.in_fp32.empty()) return text;
  return fmt::format("{}, with GlobalOptimManager's override of optim_bits to 32 for {}", text,
                     labels_in_fp32(job, candidate));
}

}  // namespace

std::span<const Framework> frameworks() {
  static constexpr auto kAll = std::to_array<Framework>(
      {{"Megatron", &in_megatron}, {"torchao", &in_torchao}, {"bitsandbytes", &in_bitsandbytes}});
  return kAll;
}

}  // namespace optbench::advise
