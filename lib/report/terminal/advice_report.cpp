#include "lib/report/terminal/advice_report.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <set>

#include "lib/core/text.h"
#include "lib/report/json_report.h"
#include "lib/report/terminal/recipe_report.h"
#include "lib/report/terminal/text_layout.h"
#include "lib/suite/replay_case.h"

namespace optbench::report {
namespace {

using advise::Advice;
using advise::Candidate;
using advise::Family;
using advise::Job;

constexpr const char* kNoRule =
    "optbench does not know this optimizer's rule; --optimizer names one to judge formats under";

std::string labelled(std::string_view label, std::string_view text) {
  return paragraph(fmt::format("{:<14}", fmt::format("{}:", label)), text);
}

// As "m 8bit, v fp16/256" or "no master; bf16 stochastic". A lossless master goes unsaid.
std::string formats_label(const Job& job, const Candidate& candidate) {
  const suite::AxisValues formats =
      suite::without_unused_formats(candidate.formats, job.config_with(candidate.formats));
  std::vector<std::string> moments;
  for (const char* axis : {"exp_avg_dtype", "exp_avg_sq_dtype"}) {
    if (!formats.contains(axis)) continue;
    const std::string& dtype = formats.at(axis);
    const bool is_scaled = dtype == "fp16" || dtype == "fp8";
    moments.push_back(is_scaled ? fmt::format("{}/{}", dtype, formats.at("state_block")) : dtype);
  }
  std::string label = moments.empty() ? "" : moments.front();
  if (moments.size() == 2 && moments[0] != moments[1])
    label = fmt::format("m {}, v {}", moments[0], moments[1]);
  if (candidate.has_lossy_weights) {
    const std::string& master = formats.at("main_params_dtype");
    label = fmt::format("{} master; {}", master == "none" ? "no" : master, label);
  }
  return formats.at("rounding") == "stochastic" ? label + ", stochastic" : label;
}

// Whether the table has a row for the candidate. One screen has room only for those that differ
// from the chosen one in their moments or in their master, and for the best known without a master.
bool is_shown(const Candidate& candidate, const Candidate& chosen) {
  const auto same = [&](const char* axis) {
    return candidate.formats.at(axis) == chosen.formats.at(axis);
  };
  const auto is = [&](const char* axis, const char* value) {
    return candidate.formats.at(axis) == value;
  };
  if (candidate.reason.empty() || candidate.unmixed_bytes > chosen.bytes) return false;
  if (same("main_params_dtype") || candidate.is_present) return true;
  if (!candidate.has_lossy_weights) return false;
  if (is("main_params_dtype", "none") && is("exp_avg_dtype", "bf16") &&
      is("exp_avg_sq_dtype", "bf16"))
    return true;
  return same("exp_avg_dtype") && same("exp_avg_sq_dtype") && same("state_block") &&
         same("rounding");
}

// With a third digit where two would not show that the error is over what is allowed.
std::string update_error_text(const std::optional<double>& error, double allowed) {
  if (!error) return "?";
  if (*error >= 100 && *error < 1e6) return fmt::format("{:.0f}", *error);
  return fmt::format("{:.{}g}", *error, *error > allowed && *error < 1.1 * allowed ? 3 : 2);
}

std::string cheaper_table(const Job& job, const Advice& advice) {
  const Candidate& chosen = advice.candidates[advice.chosen];
  std::string rows;
  for (const Candidate& candidate : advice.candidates) {
    if (!is_shown(candidate, chosen)) continue;
    rows += paragraph(fmt::format("  {:5.2f}  {:<31} {:<7} ", candidate.unmixed_bytes,
                                  formats_label(job, candidate),
                                  update_error_text(candidate.unmixed_error, advice.allowed_error)),
                      candidate.reason);
  }
  if (rows.empty()) return "";
  return fmt::format("\n  {:>5}  {:<31} {:<7} {}\n{}", "bytes", "cheaper formats", "error",
                     "why not", rows) +
         paragraph(
             "  ",
             "bytes: of state for each weight. error: update error, or ? if not measured. m, "
             "v: the first and second moments. fp8/32: FP8 with a scale for each 32 elements.");
}

std::set<Algorithm> rules_of(const Job& job) {
  std::set<Algorithm> rules;
  for (const Family& family : job.families) rules.insert(family.rule);
  return rules;
}

std::string job_summary(const Job& job) {
  std::vector<std::string> rules;
  for (const Algorithm rule : rules_of(job)) {
    std::vector<std::string> betas;
    for (const SlotSpec& moment : rule_of(rule).slots) {
      if (!moment.beta.empty())
        betas.push_back(
            fmt::format("{} {:g}", moment.beta, job.config.settings_of(rule)[moment.beta]));
    }
    rules.push_back(betas.empty()
                        ? rule_of(rule).title
                        : fmt::format("{} ({})", rule_of(rule).title, fmt::join(betas, ", ")));
  }
  return fmt::format("{}{}; {} {} weights", fmt::join(rules, " and "),
                     job.lr > 0 ? fmt::format(", peak lr {:.3g}", job.lr) : "",
                     with_commas(job.elements), job.values.at("params_dtype"));
}

// Where the probes' gradients came from.
std::string gradients_of(const Job& job, const Family& family) {
  if (!family.can_be_judged()) return "none";
  if (!family.has_own_gradients) return "synthetic";
  return job.evidence.kind == "trace" ? "recorded" : "moments";
}

std::string evidence_summary(const Job& job) {
  std::vector<std::string> invented;
  for (const Family& family : job.families) {
    if (gradients_of(job, family) == "synthetic") invented.push_back(family.label);
  }
  if (invented.empty()) return job.evidence.description;
  if (std::ranges::none_of(job.families, &Family::has_own_gradients))
    return job.evidence.description + ", so synthetic heavy-tailed gradients stand in for yours";
  return fmt::format("{}; synthetic gradients stand in for those of {}", job.evidence.description,
                     fmt::join(invented, ", "));
}

std::vector<std::string> notes_on(const Job& job, const Advice& advice) {
  std::vector<std::string> notes = job.notes;
  if (!std::ranges::all_of(job.families, &Family::can_be_judged))
    notes.emplace_back(
        "Muon's matrices keep fp32 state, since a sample cannot show what a format does to their "
        "update; optbench run --grads judges that on a trace of whole matrices");
  const auto present = std::ranges::find_if(advice.candidates, &Candidate::is_present);
  if (present != advice.candidates.end() && !present->reason.empty())
    notes.push_back(fmt::format(
        "the job's present formats ({}) {}: {}", formats_label(job, *present),
        present->standing == Candidate::Standing::unjudged ? "were not shown to be safe"
                                                           : "are not within the margin",
        present->reason));
  return notes;
}

std::string memory_summary(const Job& job, const Advice& advice) {
  const auto present = static_cast<double>(advice.present_bytes);
  const auto chosen = static_cast<double>(advice.chosen_bytes);
  std::string change = "as now";
  if (chosen != present)
    change = fmt::format("in place of {}, which {} {}", with_byte_unit(present),
                         chosen < present ? "saves" : "costs another",
                         with_byte_unit(std::fabs(present - chosen)));
  const comm::Mesh& mesh = job.config.mesh;
  return fmt::format("{} of state {}{}", with_byte_unit(chosen), change,
                     mesh.world() == 1
                         ? ""
                         : fmt::format(" on the fullest rank of {} ({})", mesh.describe(),
                                       job.config.distributed.sharded ? "sharded" : "not sharded"));
}

std::string choice_summary(const Job& job, const Candidate& chosen) {
  std::string text = formats_label(job, chosen);
  if (!chosen.has_lossy_weights && !text.starts_with("m ")) text.insert(0, "moments in ");
  if (chosen.formats.at("main_params_dtype") == "remainder")
    text += "; a remainder master (the 16 bits that a bf16 weight lacks)";
  std::vector<std::string> labels;
  labels.reserve(chosen.in_fp32.size());
  for (const size_t index : chosen.in_fp32) labels.push_back(job.families[index].label);
  if (!labels.empty()) text += fmt::format("; fp32 state for {}", fmt::join(labels, ", "));
  return fmt::format("{}. {:.2f} bytes of state for each weight, {}", text, chosen.bytes,
                     chosen.is_lossless()
                         ? "and nothing is lost"
                         : fmt::format("with an update error of {:.2g}", chosen.error.value_or(0)));
}

Document optional_number(const std::optional<double>& value) {
  return value ? number(*value) : Document();
}

Document choice_json(const Job& job, const Candidate& candidate) {
  Document kept = Document::array();
  for (const size_t index : candidate.in_fp32) kept.push_back(job.families[index].label);
  return {{"flags", advise::flags_of(job, advise::mixed_formats(job, candidate))},
          {"state_bytes_per_param", candidate.bytes},
          {"update_error", optional_number(candidate.error)},
          {"in_fp32", kept}};
}

Document candidate_json(const Job& job, Candidate candidate) {
  constexpr std::array kStandings{"unconfirmed", "safe", "unsafe", "unjudged"};
  const bool is_over =
      candidate.standing != Candidate::Standing::unjudged && !candidate.reason.empty();
  // An entry is of the formats alone, with no family in fp32 that could have had them.
  std::erase_if(candidate.in_fp32,
                [&](size_t index) { return job.families[index].can_be_judged(); });
  return {{"flags", advise::flags_of(job, advise::mixed_formats(job, candidate))},
          {"state_bytes_per_param", candidate.unmixed_bytes},
          {"status", is_over ? "unsafe" : kStandings.at(static_cast<size_t>(candidate.standing))},
          {"update_error", optional_number(candidate.unmixed_error)},
          {"reason", text_or_null(candidate.reason)}};
}

void add_advice(const Job& job, const Advice& advice, Document& into) {
  into["recommendation"] = choice_json(job, advice.candidates[advice.chosen]);
  into["memory"] = {{"layout", job.config.mesh.describe()},
                    {"sharded", job.config.distributed.sharded},
                    {"present_flags", advise::flags_of(job, job.present_formats())},
                    {"present_state_bytes", advice.present_bytes},
                    {"state_bytes", advice.chosen_bytes},
                    {"saved_bytes", static_cast<int64_t>(advice.present_bytes) -
                                        static_cast<int64_t>(advice.chosen_bytes)}};
  for (const advise::Offer& offer : advice.offers) {
    Document& entry = into["frameworks"][lowercase(offer.framework)];
    entry[offer.candidate ? "use" : "reason"] = offer.text;
    if (offer.candidate) entry.update(choice_json(job, advice.candidates[*offer.candidate]));
  }
  into["probes"] = {{"steps", job.steps},
                    {"elements", advice.probe_elements},
                    {"max_drift", job.config.checks.max_drift},
                    {"allowed_error", advice.allowed_error}};
  for (const Family& family : job.families)
    into["families"].push_back({{"name", family.label},
                                {"rule", name_of(family.rule)},
                                {"tensors", family.tensors.size()},
                                {"elements", family.elements},
                                {"gradients", gradients_of(job, family)}});
  for (const Candidate& candidate : advice.candidates)
    into["candidates"].push_back(candidate_json(job, candidate));
}

}  // namespace

std::string advice_text(const Job& job, const std::optional<Advice>& advice) {
  std::string text = labelled("Evidence", evidence_summary(job));
  if (!advice) return text + paragraph("NO VERDICT: ", kNoRule);
  const Candidate& chosen = advice->candidates[advice->chosen];
  text += labelled("Job", job_summary(job));
  if (advice->probe_elements > 0)
    text += labelled(
        "Safe means",
        fmt::format("an update error within {:g} (half the limit) in each kind of tensor over {}",
                    advice->allowed_error, counted(job.steps, "step")));
  text += cheaper_table(job, *advice) + "\n";
  for (const advise::Offer& offer : advice->offers) {
    const Candidate* own = offer.candidate ? &advice->candidates[*offer.candidate] : nullptr;
    text += labelled(
        offer.framework,
        own == nullptr ? offer.text : fmt::format("{} ({:.2f} bytes)", offer.text, own->bytes));
  }
  for (const std::string& note : notes_on(job, *advice)) text += labelled("Note", note);
  text += "\n" + labelled("Recommended", choice_summary(job, chosen));
  text += labelled("Memory", memory_summary(job, *advice));
  // On one line, however long, so that it can be copied.
  return text + fmt::format("{:<14}{}\n",
                            "Flags:", advise::flags_of(job, advise::mixed_formats(job, chosen)));
}

std::string advice_json(const Job& job, const std::optional<Advice>& advice,
                        const suite::Selection& selection) {
  Document document{{"format", "optbench-advice"}, {"version", 1}, {"recommendation", nullptr}};
  document["evidence"] = {{"kind", job.evidence.kind},
                          {"place", text_or_null(job.evidence.place)},
                          {"description", evidence_summary(job)}};
  add_recipe(selection, document);
  if (advice) {
    add_advice(job, *advice, document);
  } else {
    document["reason"] = kNoRule;
  }
  document["notes"] = advice ? notes_on(job, *advice) : job.notes;
  return report_text(document);
}

}  // namespace optbench::report
