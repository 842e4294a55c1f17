#include "lib/report/gate/comparison.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <set>

#include "lib/core/text.h"
#include "lib/report/gate/case_matching.h"
#include "lib/report/gate/speed_verdict.h"
#include "lib/verify/check_table.h"

namespace optbench::report {
namespace {

using run::CaseResult;
using verify::Status;
using verify::Unchecked;

constexpr double kMostDriftGrowth = 0.1;
// A count of bytes is exact. A measured peak moves by pages, and by what the allocator keeps.
constexpr double kMostPeakGrowth = 0.05;
constexpr double kPeakNoiseBytes = 8 << 20;

bool is_judged(Status status) { return status != Status::skip && status != Status::error; }

const Document& entry_of(const SavedReport& report, const CaseResult& result) {
  return report.entry(static_cast<size_t>(&result - report.results().data()));
}

// Whether the result warns that it had no evidence of something that `topic` is a part of.
bool is_warned_of(const CaseResult& result, std::string_view topic) {
  return std::ranges::any_of(result.findings.unchecked, [&](const Unchecked& item) {
    return item.kind == Unchecked::Kind::no_evidence && item.what.find(topic) != std::string::npos;
  });
}

class Gate {
 public:
  Gate(const SavedReport& baseline, const SavedReport& fresh, const GateLimits& limits)
      : baseline_(baseline), fresh_(fresh), comparison_{baseline.origin(), limits, {}} {}

  Comparison run() && {
    const std::vector<const CaseResult*> partners = partners_of(baseline_, fresh_);
    for (const CaseResult& result : baseline_.results()) timed_cases_ += result.timing ? 1 : 0;
    const std::set<std::string> in_other_shards = others_of(fresh_);
    int64_t elsewhere = 0;
    for (size_t index = 0; index < partners.size(); ++index) {
      const CaseResult& old = baseline_.results()[index];
      if (partners[index] != nullptr) {
        compare(old, *partners[index]);
      } else if (in_other_shards.contains(without_device(old.test->id))) {
        ++elsewhere;
      } else if (fresh_.gap().empty()) {
        add(Verdict::regression, "coverage", old,
            "the case vanished: the baseline has it, and the new run does not");
      }
    }
    const std::set<const CaseResult*> claimed(partners.begin(), partners.end());
    const std::set<std::string> not_in_baseline = others_of(baseline_);
    for (const CaseResult& result : fresh_.results()) {
      if (claimed.contains(&result)) continue;
      if (not_in_baseline.contains(without_device(result.test->id)))
        add(Verdict::inconclusive, "coverage", result,
            "another shard of the baseline has it; merge those with optbench report");
      judge_newcomer(result);
    }
    judge_whole(elsewhere);
    std::ranges::stable_sort(comparison_.differences, {}, &Difference::verdict);
    return std::move(comparison_);
  }

 private:
  void add(Verdict verdict, const char* topic, const CaseResult& result, std::string text) {
    comparison_.differences.push_back(
        {verdict, topic, result.test->id, std::move(text), result.repro});
  }

  void judge_whole(int64_t elsewhere) {
    const auto say = [&](Verdict verdict, std::string text) {
      comparison_.differences.push_back({verdict, "coverage", "", std::move(text), ""});
    };
    if (elsewhere > 0)
      say(Verdict::note,
          fmt::format("other shards have {} of the baseline", counted(elsewhere, "case")));
    if (!baseline_.gap().empty())
      say(Verdict::inconclusive, "the baseline is incomplete: " + baseline_.gap());
    if (!fresh_.gap().empty())
      say(Verdict::inconclusive, "the new report is incomplete: " + fresh_.gap());
    if (comparison_.cases == 0) say(Verdict::inconclusive, "no case was judged in both reports");
  }

  void judge_newcomer(const CaseResult& now) {
    if (now.status == Status::fail) {
      add(Verdict::regression, "failure", now, "a new case fails: " + now.reason);
    } else if (now.status == Status::error) {
      if (now.started)
        add(Verdict::inconclusive, "failure", now, "a new case ended in an error: " + now.reason);
    } else if (now.has_no_verdict) {
      add(Verdict::inconclusive, "coverage", now, "it has no verdict: " + now.reason);
    } else {
      add(Verdict::note, "coverage", now, "the baseline has no result for it");
    }
  }

  void compare(const CaseResult& old, const CaseResult& now) {
    if (now.status == Status::error) {
      if (now.started)
        add(Verdict::inconclusive, "failure", now, "it ended in an error: " + now.reason);
    } else if (now.status == Status::skip) {
      compare_skipped(old, now);
    } else if (!is_judged(old.status)) {
      if (old.status == Status::error)
        add(Verdict::inconclusive, "coverage", now, "the baseline has only an error for it");
      judge_newcomer(now);
    } else {
      ++comparison_.cases;
      compare_devices(old, now);
      const bool is_newly_failing = compare_checks(old, now);
      compare_coverage(old, now);
      if (compare_lengths(old, now)) {
        compare_digests(old, now);
        compare_drift(old, now);
      }
      compare_memory(old, now);
      if (!is_newly_failing) compare_speed(old, now);
    }
  }

  void compare_skipped(const CaseResult& old, const CaseResult& now) {
    if (old.status != Status::skip)
      return add(Verdict::regression, "coverage", now, "it is now skipped: " + now.reason);
    if (now.has_no_verdict) judge_newcomer(now);
    compare_coverage(old, now);
  }

  // Equal bits from the CPU say nothing of a GPU that has gone missing.
  void compare_devices(const CaseResult& old, const CaseResult& now) {
    const bool has_other_backend =
        old.tested && now.tested && old.tested->backend != now.tested->backend;
    if (has_other_backend) {
      add(Verdict::inconclusive, "coverage", now, unlike_devices(old, now));
    } else if (old.test->id != now.test->id) {
      add(Verdict::note, "coverage", now, "it stands in for " + old.test->id);
    }
  }

  // Returns whether the case has a failure that the baseline does not.
  bool compare_checks(const CaseResult& old, const CaseResult& now) {
    std::vector<std::string> failures;
    for (const verify::CheckResult& check : now.findings.checks) {
      const verify::CheckResult* before = old.findings.find(check.name);
      const bool had_failed = before != nullptr && before->has_failed();
      const bool is_worse = had_failed && check.status == Status::fail &&
                            check.value > before->value * (1 + kMostDriftGrowth);
      if (!check.has_failed() || (had_failed && !is_worse)) continue;
      failures.push_back(fmt::format("{}: {}{}", check.name, check.reason,
                                     check.cause.empty() ? "" : ": " + check.cause));
    }
    if (failures.empty() && now.status == Status::fail && old.status != Status::fail)
      failures.push_back(now.reason);
    if (!failures.empty()) {
      add(Verdict::regression, "failure", now,
          fmt::format("a check now fails{}. {}",
                      old.status == Status::fail ? ", or fails by more" : "",
                      fmt::join(failures, "; ")));
      return true;
    }
    if (now.status == Status::fail)
      add(Verdict::note, "failure", now, "it still fails, as in the baseline");
    return false;
  }

  void compare_coverage(const CaseResult& old, const CaseResult& now) {
    for (const verify::CheckResult& check : old.findings.checks) {
      const verify::CheckResult* same = now.findings.find(check.name);
      if (check.status == Status::skip || (same != nullptr && same->status != Status::skip))
        continue;
      // A check that is always on may be listed only when it fails, and vanish once that is mended.
      if (!verify::check_named(check.name).is_selectable() && check.has_failed()) continue;
      add(Verdict::regression, "coverage", now,
          fmt::format("its {} check no longer runs{}", check.name,
                      same == nullptr || same->reason.empty() ? "" : ": " + same->reason));
    }
    if (now.test->suite != "check") return;
    compare_trace_warnings(old, now);
    compare_trace_scopes(old, now);
  }

  // The restarts, the log and the elements outside the sample are parts of checks that no warning
  // names.
  void compare_trace_scopes(const CaseResult& old, const CaseResult& now) {
    for (const std::string_view part : {"restart", "outside the sample", "steps between"}) {
      const auto names_it = [&](const std::string& text) {
        return text.find(part) != std::string::npos;
      };
      const std::vector<Unchecked>& open = now.findings.unchecked;
      const auto found = std::ranges::find_if(open, names_it, &Unchecked::what);
      if (found != open.end() && std::ranges::any_of(old.findings.checked, names_it) &&
          !is_warned_of(now, part))
        add(Verdict::regression, "coverage", now, "it no longer checks " + found->text());
    }
  }

  // A trace's check can pass while a part of it, such as the clipping, is "not checked". A baseline
  // that kept no warnings cannot tell whether that is new.
  void compare_trace_warnings(const CaseResult& old, const CaseResult& now) {
    if (!entry_of(baseline_, old).contains("warnings")) return;
    for (const Unchecked& item : now.findings.unchecked) {
      const bool is_whole_check =
          now.findings.find(item.what) != nullptr || verify::check_named(item.what).is_selectable();
      if (item.kind == Unchecked::Kind::no_evidence && !is_whole_check &&
          !is_warned_of(old, item.what))
        add(Verdict::regression, "coverage", now, "unlike in the baseline, " + item.warning);
    }
  }

  bool compare_lengths(const CaseResult& old, const CaseResult& now) {
    const auto steps = [](const CaseResult& result) {
      return result.resolved.contains("steps") ? result.resolved.at("steps") : "";
    };
    if (steps(old) == steps(now)) return true;
    add(Verdict::inconclusive, "digest", now,
        fmt::format("it took {} steps, and the baseline {}, so their results cannot be compared",
                    steps(now), steps(old)));
    return false;
  }

  void compare_digests(const CaseResult& old, const CaseResult& now) {
    if (!old.digest) return;
    ++comparison_.digests;
    if (old.digest == now.digest) return;
    const bool is_allowed = comparison_.limits.allows_bit_changes;
    const std::string change =
        now.digest ? fmt::format("the bits of its result changed (digest {:.8} became {:.8})",
                                 *old.digest, *now.digest)
                   : "it no longer has a digest of its bits";
    const std::string checks =
        now.status == Status::fail
            ? "and a check fails"
            : fmt::format("but its checks still {}{}",
                          now.status == Status::pass ? "pass" : "go as expected",
                          is_allowed ? "" : "; if that is meant, use --allow-bit-changes");
    add(is_allowed ? Verdict::note : Verdict::regression, "digest", now, change + ", " + checks);
  }

  void compare_drift(const CaseResult& old, const CaseResult& now) {
    if (!old.findings.drift || !now.findings.drift) return;
    const double before = old.findings.drift->overall.update_error;
    const double after = now.findings.drift->overall.update_error;
    if (after <= before * (1 + kMostDriftGrowth) || !std::isfinite(before)) return;
    // With no digest, the bits depend on the machine, and so does the drift.
    const bool is_comparable = old.digest || unlike_devices(old, now).empty();
    add(is_comparable ? Verdict::regression : Verdict::note, "drift", now,
        fmt::format("its update error against FP32 grew from {:.3g} to {:.3g}{}", before, after,
                    is_comparable ? "" : ", on another machine"));
  }

  void compare_memory(const CaseResult& old, const CaseResult& now) {
    const auto grew = [&](const char* what, double before, double after, double room = 0) {
      if (before <= 0 || after <= before + room) return false;
      add(Verdict::regression, "memory", now,
          fmt::format(
              "its {} grew by {:.2f}%, from {} to {} bytes", what, 100 * (after / before - 1),
              before < 1000 ? fmt::format("{:.6g}", before) : with_commas(std::llround(before)),
              after < 1000 ? fmt::format("{:.6g}", after) : with_commas(std::llround(after))));
      return true;
    };
    const auto fullest = [](const CaseResult& result) {
      const std::vector<size_t>& bytes = result.allocated_bytes;
      return bytes.empty() ? 0 : static_cast<double>(*std::ranges::max_element(bytes));
    };
    if (grew("state for each parameter", old.state_bytes_per_element,
             now.state_bytes_per_element) ||
        grew("allocated memory", fullest(old), fullest(now)) || !old.timing || !now.timing)
      return;
    const auto peak = static_cast<double>(old.timing->memory.peak);
    if (!grew("resting memory", static_cast<double>(old.timing->memory.resting),
              static_cast<double>(now.timing->memory.resting)) &&
        unlike_devices(old, now).empty())
      grew("peak memory", peak, static_cast<double>(now.timing->memory.peak),
           kMostPeakGrowth * peak + kPeakNoiseBytes);
  }

  void compare_speed(const CaseResult& old, const CaseResult& now) {
    if (!old.timing && now.timing)
      add(Verdict::inconclusive, "speed", now, "the baseline has no time for it");
    if (!old.timing) return;
    ++comparison_.timings;
    const SpeedVerdict speed = judge_speed(old, now, comparison_.limits.max_slowdown, timed_cases_);
    add(speed.verdict, "speed", now, speed.text);
  }

  const SavedReport& baseline_;
  const SavedReport& fresh_;
  Comparison comparison_;
  int64_t timed_cases_ = 0;
};

}  // namespace

std::string_view name_of(Verdict verdict) {
  constexpr std::array kNames{"note", "inconclusive", "regression"};
  return kNames.at(static_cast<size_t>(verdict));
}

int64_t Comparison::count(Verdict verdict) const {
  return std::ranges::count(differences, verdict, &Difference::verdict);
}

run::ExitStatus Comparison::exit_status() const {
  if (count(Verdict::regression) > 0) return run::ExitStatus::failed;
  return count(Verdict::inconclusive) > 0 ? run::ExitStatus::no_verdict : run::ExitStatus::passed;
}

Comparison compare_reports(const SavedReport& baseline, const SavedReport& fresh,
                           const GateLimits& limits) {
  return Gate(baseline, fresh, limits).run();
}

Document comparison_json(const Comparison& comparison) {
  Document differences = Document::array();
  for (const Difference& found : comparison.differences) {
    differences.push_back({{"verdict", name_of(found.verdict)},
                           {"topic", found.topic},
                           {"id", text_or_null(found.id)},
                           {"text", found.text},
                           {"repro", found.repro}});
  }
  return {{"format", "optbench-comparison"},
          {"version", 1},
          {"baseline", comparison.baseline},
          {"max_slowdown", comparison.limits.max_slowdown},
          {"allow_bit_changes", comparison.limits.allows_bit_changes},
          {"exit_status", static_cast<int>(comparison.exit_status())},
          {"compared",
           {{"cases", comparison.cases},
            {"digests", comparison.digests},
            {"timings", comparison.timings}}},
          {"differences", differences}};
}

Comparison comparison_in(const Document& saved) {
  const Document& counts = saved.at("compared");
  Comparison comparison{
      text_in(saved, "baseline"), {}, {}, counts.at("cases"), counts.at("digests"),
      counts.at("timings")};
  if (member(saved, "max_slowdown").is_number())
    comparison.limits.max_slowdown = saved.at("max_slowdown");
  for (const Document& found : member(saved, "differences")) {
    const std::string word = text_in(found, "verdict");
    const Verdict doubtful = word == "inconclusive" ? Verdict::inconclusive : Verdict::regression;
    comparison.differences.push_back({word == "note" ? Verdict::note : doubtful,
                                      text_in(found, "topic"), text_in(found, "id"),
                                      text_in(found, "text"), text_in(found, "repro")});
  }
  return comparison;
}

}  // namespace optbench::report
