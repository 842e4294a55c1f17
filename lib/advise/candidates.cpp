#include "lib/advise/candidates.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>

#include "lib/core/errors.h"
#include "lib/run/drift_probe.h"
#include "lib/suite/replay_case.h"

namespace optbench::advise {
namespace {

struct MomentFormats {
  const char* first;
  const char* second;
  const char* block = "tensor";
  const char* rounding = "nearest";
};

// In both lists, of two that cost the same the earlier is preferred. A second moment needs more
// range than a first, so it is never the narrower of the two.
constexpr std::array kMasters{"fp32", "remainder", "kahan", "fp16", "none"};
constexpr auto kMomentFormats = std::to_array<MomentFormats>({
    {"fp32", "fp32"},
    {"fp32", "fp32", "tensor", "stochastic"},
    {"bf16", "fp32"},
    {"bf16", "fp32", "tensor", "stochastic"},
    {"fp16", "fp32", "256"},
    {"8bit", "fp32"},
    {"bf16", "bf16"},
    {"bf16", "bf16", "tensor", "stochastic"},
    {"fp16", "fp16"},
    {"bf16", "fp16", "256"},
    {"fp16", "fp16", "256"},
    {"fp16", "fp16", "32"},
    {"8bit", "bf16"},
    {"8bit", "fp16", "256"},
    {"fp8", "bf16", "32"},
    {"fp8", "bf16", "32", "stochastic"},
    {"8bit", "8bit"},
    {"8bit", "8bit", "tensor", "stochastic"},
    {"fp8", "fp8"},
    {"fp8", "fp8", "256"},
    {"fp8", "fp8", "32", "stochastic"},
});

bool has_lossy_moment(const Storage& storage) {
  return std::ranges::any_of(
      kMoments, [&](Slot slot) { return storage.has(slot) && !storage.format(slot).lossless(); });
}

class Collector {
 public:
  explicit Collector(const Job& job) : job_(job) {
    for (size_t index = 0; index < job.families.size(); ++index) {
      if (!job.families[index].can_be_judged()) unjudged_.push_back(index);
    }
    allows_lossy_ = job.steps > 0 && unjudged_.size() < job.families.size() &&
                    std::ranges::all_of(unjudged_, [&](size_t index) {
                      return job.families[index].can_stay_in_fp32();
                    });
  }

  // Leaves out formats that the job cannot have, and those that store it as an earlier one does.
  void add(const suite::AxisValues& formats, bool is_present) {
    Candidate candidate;
    candidate.formats = formats;
    candidate.is_present = is_present;
    std::vector<Storage> storages;
    try {
      const suite::CaseConfig config = job_.config_with(formats);
      storages = config.storages();
      candidate.has_lossy_weights = run::has_lossy_weights(config);
      candidate.has_lossy_moments = std::ranges::any_of(storages, &has_lossy_moment);
      if (!candidate.is_lossless() && !allows_lossy_) return;
      if (!candidate.is_lossless()) candidate.in_fp32 = unjudged_;
      candidate.bytes = candidate.unmixed_bytes =
          job_.state_bytes_per_param(mixed_formats(job_, candidate));
    } catch (const InputError&) {
      return;
    }
    const auto same = std::ranges::find(storages_, storages);
    if (same != storages_.end()) {
      candidates[static_cast<size_t>(same - storages_.begin())].is_present |= is_present;
      return;
    }
    storages_.push_back(std::move(storages));
    candidates.push_back(std::move(candidate));
  }

  std::vector<Candidate> candidates;

 private:
  const Job& job_;
  std::vector<size_t> unjudged_;
  bool allows_lossy_ = false;
  std::vector<std::vector<Storage>> storages_;  // of each candidate
};

}  // namespace

std::vector<Candidate> candidates_for(const Job& job) {
  Collector collector(job);
  for (const char* master : kMasters) {
    for (const MomentFormats& moments : kMomentFormats)
      collector.add({{"main_params_dtype", master},
                     {"exp_avg_dtype", moments.first},
                     {"exp_avg_sq_dtype", moments.second},
                     {"state_block", moments.block},
                     {"rounding", moments.rounding}},
                    false);
  }
  if (job.config.fp32_state.empty() && !job.config.fp32_vectors)
    collector.add(job.present_formats(), true);
  std::ranges::stable_sort(collector.candidates, {}, &Candidate::bytes);
  return std::move(collector.candidates);
}

suite::AxisValues mixed_formats(const Job& job, const Candidate& candidate) {
  suite::AxisValues formats = candidate.formats;
  std::vector<std::string> patterns;
  for (const size_t index : candidate.in_fp32) {
    if (job.families[index].is_vectors) {
      formats["fp32_vectors"] = "true";
    } else {
      patterns.push_back(job.families[index].pattern);
    }
  }
  if (!patterns.empty()) formats["fp32_state"] = fmt::format("{}", fmt::join(patterns, ","));
  return formats;
}

std::string flags_of(const Job& job, const suite::AxisValues& formats) {
  suite::AxisValues values = suite::without_unused_formats(formats, job.config_with(formats));
  values["params_dtype"] = job.values.at("params_dtype");
  if (values["params_dtype"] == "fp32") values.erase("main_params_dtype");
  if (values.contains("exp_avg_dtype") && values.contains("exp_avg_sq_dtype") &&
      values["exp_avg_dtype"] == values["exp_avg_sq_dtype"]) {
    values["moment_dtype"] = values.extract("exp_avg_dtype").mapped();
    values.erase("exp_avg_sq_dtype");
  }
  std::vector<std::string> words;
  for (const suite::Axis& axis : suite::axes()) {
    const auto found = values.find(axis.name);
    // A dtype is given even at its default, so that the flags override a recipe's.
    if (found == values.end() || (found->second == axis.fallback && !axis.name.ends_with("_dtype")))
      continue;
    words.push_back(suite::flag_of(axis.name));
    if (axis.domain.type != suite::ValueType::boolean)
      words.push_back(suite::shell_word(found->second));
  }
  return fmt::format("{}", fmt::join(words, " "));
}

}  // namespace optbench::advise
