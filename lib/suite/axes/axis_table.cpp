// The axes that say what is run and how it is checked, and the table of all sections.
#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>

#include "lib/backend/cpu_backend.h"
#include "lib/core/errors.h"
#include "lib/core/text.h"
#include "lib/suite/axes/axis_sections.h"
#include "lib/suite/axes/domains.h"
#include "lib/workload/built_in_models.h"

namespace optbench::suite {
namespace {

using workload::GradientPattern;
using workload::WeightPattern;

Domain model_domain() {
  const std::string description = fmt::format(
      "{}; shapes (278011, 100x100, 7+1000*3x5); a config.json; safetensors; a model folder; sizes "
      "(llama:layers=2+...)",
      fmt::join(workload::built_in_model_names(), ", "));
  const auto canonical = [description](const std::string& text) {
    if (text.empty() || text.find('\0') != std::string::npos) {
      throw InputError(
          fmt::format("{} names no model; the choices are {}", quote(text), description));
    }
    return workload::is_literal_model(text) ? lowercase(text) : text;
  };
  return {ValueType::text, description, canonical, STORE_IN(model),
          workload::built_in_model_names()};
}

// A pattern's name wins over a folder's.
Domain or_trace(const Domain& patterns) {
  const auto is_trace = [patterns](const std::string& text) {
    const std::vector<std::string>& names = patterns.choices;
    std::error_code ignored;
    return std::ranges::count(names, lowercase(text)) == 0 &&
           (text.find('/') != std::string::npos || std::filesystem::is_directory(text, ignored));
  };
  return {ValueType::text, patterns.description + ", or a trace folder",
          [=](const std::string& text) { return is_trace(text) ? text : patterns.canonical(text); },
          [=](CaseConfig& c, const std::string& v) {
            if (!is_trace(v)) return patterns.apply(c, v);
            c.grads = GradientPattern::recorded;
            c.trace = v;
          },
          patterns.choices};
}

Domain isa_domain() {
  std::vector<std::string> names = backend::cpu_isas();
  names.insert(names.begin(), "best");
  Domain domain =
      word_domain(names, [](CaseConfig& c, const std::string& v) { c.isa = v == "best" ? "" : v; });
  domain.description = "best, or one that optbench info lists";
  return domain;
}

}  // namespace

std::vector<Axis> workload_axes() {
  return {
      {"model", "model", "tiny",
       "the model whose tensors are updated; a name such as gpt2, a shape such as 100x100, or a "
       "model's folder",
       model_domain()},
      {"layers", "layers", "all", "how many of the model's layers to keep; they are its first",
       count_domain(1, workload::kMaxTensors, STORE_IN(layers), "all")},
      {"weights", "weights", "model",
       "the initial weights; edge mixes in zero, tiny, huge and non-finite ones",
       choice_domain<WeightPattern>(
           {{"model", WeightPattern::model}, {"edge", WeightPattern::edge}}, STORE_IN(weights))},
      {"grads", "grads", "gaussian",
       "the pattern of the gradients; wide is heavy-tailed, and unless this flag is given, drift "
       "must hold on wide too; backprop trains --model mlp or linear; a trace replays a job's own",
       or_trace(choice_domain<std::optional<GradientPattern>>(
           {{"gaussian", GradientPattern::gaussian},
            {"uniform", GradientPattern::uniform},
            {"wide", GradientPattern::wide},
            {"decaying", GradientPattern::decaying},
            {"sparse", GradientPattern::sparse},
            {"spiky", GradientPattern::spiky},
            {"backprop", std::nullopt},
            {"noise", GradientPattern::noise},
            {"zeros", GradientPattern::zeros},
            {"subnormal", GradientPattern::subnormal},
            {"ties", GradientPattern::ties},
            {"huge", GradientPattern::huge},
            {"nonfinite", GradientPattern::nonfinite}},
           STORE_IN(grads)))},
      {"steps", "steps", "auto",
       "the number of steps; auto is 100 with lossless state, and otherwise at least 5 / (1 - "
       "beta2), or the same of SGD's momentum; auto is cut, to no fewer than 5, to keep steps x "
       "elements under 2^30, and a small probe then settles drift",
       count_domain(1, 1'000'000'000, STORE_IN(steps), "auto")},
      {"seed", "seed", "0",
       "the random seed; it sets the weights, the gradients and stochastic rounding",
       count_domain(0, UINT64_MAX, STORE_IN(seed))},
      {"view_offset", "offset", "0",
       "misalignment of the tensors; parameters and gradients begin this many elements past an "
       "aligned address",
       count_domain(0, 63, STORE_IN(view_offset)),
       [](const CaseConfig& c) { return !c.has_ranks(); }},
  };
}

std::vector<Axis> harness_axes() {
  return {
      {"checks", "checks", "all", "the checks to run; this list does not multiply",
       subset_domain(verify::check_names(),
                     [](CaseConfig& c, const std::vector<std::string>& v) {
                       c.checks.names = {v.begin(), v.end()};
                     })},
      {"max_drift", "limit", "0.05",
       "the largest update error that passes; the drift check fails above it",
       non_negative_domain(STORE_IN(checks.max_drift))},
      {"max_loss_gap", "gap_limit", "none",
       "the limit of the convergence check; it is the share of an unquantised run's fall in loss "
       "that may be lost, and setting it turns that check on",
       or_word("none", non_negative_domain(STORE_IN(checks.max_loss_gap))),
       [](const CaseConfig& c) { return !c.grads; }},
      {"low_memory", "low_memory", "false",
       "use as little host memory as possible; it streams even a case that fits and leaves out the "
       "FP32 run, so there is no fp32 check, and a probe judges drift",
       boolean_domain(STORE_IN(low_memory))},
      {"backend", "backend", "auto", "the kind of device; auto takes a GPU if it can use one",
       word_domain({"auto", "cpu", "cuda"}, STORE_IN(backend))},
      {"threads", "threads", "all", "CPU threads; the CPU kernels and the checks use them",
       count_domain(1, 1024, STORE_IN(threads), "all")},
      {"isa", "isa", "best", "the CPU kernels' instruction set", isa_domain()},
  };
}

const std::vector<Axis>& axes() {
  static const std::vector<Axis> table = [] {
    std::vector<Axis> all;
    for (const auto& [section, part] : {std::pair{"Optimizer", optimizer_axes()},
                                        {"Groups", group_axes()},
                                        {"Schedules", schedule_axes()},
                                        {"The step", step_axes()},
                                        {"Formats", format_axes()},
                                        {"FP8", fp8_axes()},
                                        {"Topology", topology_axes()},
                                        {"Workload", workload_axes()},
                                        {"Subject", subject_axes()},
                                        {kSubjectRules, subject_rule_axes()},
                                        {"Checks and devices", harness_axes()}}) {
      for (const Axis& axis : part) all.emplace_back(axis).section = section;
    }
    return all;
  }();
  return table;
}

}  // namespace optbench::suite
