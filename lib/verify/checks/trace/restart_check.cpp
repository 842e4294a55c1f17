// What a restart must bring back depends on what it begins with; job_history.h finds that out.
// - With the weights or the moments of a saved state, or those weights rounded to 16 bits, or a
//   scheduler at a position that the earlier run reached, it must have all of that state.
// - With other weights from along the earlier run's path, as from a checkpoint of the model alone,
//   it must have moments, a count, unrounded weights, the settings that were constant, and an lr
//   from that part of the schedule. The rest is listed as not checked.
// - With the earlier run's initial weights, or unrelated ones, it is a new run and no restart.
#include "lib/verify/checks/trace/job_checks.h"

#include <fmt/format.h>

#include "lib/core/text.h"
#include "lib/verify/checks/trace/restored_state.h"

namespace optbench::verify {
namespace {

using subject::JobEvent;
using subject::Restart;
using subject::TraceFile;

// After a change of layout, a rank's elements are looked for in this many of the old ranks' files.
constexpr size_t kMostSourceRanks = 8;

// Its own rank's file in the first source that has one. But one rank often saves for all.
std::vector<std::shared_ptr<const TraceFile>> sources_for(const subject::Trace& trace,
                                                          const Restart& restart,
                                                          const TraceFile& now) {
  for (const JobEvent& source : restart.sources) {
    const std::shared_ptr<const TraceFile> own = trace.open(source, now.header.rank);
    if (own && own->world_size == now.world_size) return {own};
  }
  std::vector<std::shared_ptr<const TraceFile>> files;
  for (const auto& entry : restart.sources.front().files) {
    if (files.size() < kMostSourceRanks)
      files.push_back(trace.open(restart.sources.front(), entry.first));
  }
  return files;
}

// Gives the values that it compared.
int64_t judge_restart(const subject::Trace& trace, const Restart& restart, ThreadPool& pool,
                      JobFaults& faults) {
  int64_t compared = 0;
  for (const auto& entry : restart.now.files) {
    const std::shared_ptr<const TraceFile> now = trace.open(restart.now, entry.first);
    if (now->header.edited) continue;
    for (const std::shared_ptr<const TraceFile>& saved : sources_for(trace, restart, *now))
      compared += judge_restored_state({trace, restart, *saved, *now, pool}, faults);
    if (entry.first == 0) judge_restored_schedule(trace, restart, *now, faults);
  }
  return restart.is_exact ? compared : 0;
}

std::string_view why_unchecked(const subject::Trace& trace, const Restart& restart) {
  if (trace.open(restart.now, restart.now.files.begin()->first)->header.edited)
    return "it is marked as edited";
  if (restart.sources.empty() || restart.is_exact)
    return "it shares no element with a state that the trace has";
  return "the recorder saw no state_dict() of its checkpoint, so only a gross loss would show";
}

// `start` says that the job is resumed, even where the folder holds nothing of its past.
void judge_declared_start(const subject::Trace& trace, const JobEvent& state, JobFaults& faults) {
  const subject::Launch* launch = trace.history().launch_at(state.step_in_launch());
  if (state.kind != JobEvent::Kind::start || launch == nullptr || launch->start == 0) return;
  const std::shared_ptr<const TraceFile> file = trace.open(state, state.files.begin()->first);
  bool needs_moments = false;
  for (const subject::TensorRecord& tensor : file->tensors) {
    const Storage needed = storage_of({}, file->header.groups[tensor.group]);
    for (const Slot slot : kMoments) {
      if (tensor.storage.has(slot) || file->header.edited) return;
      needs_moments = needs_moments || (needed.has(slot) && needed.has_known_rule());
    }
  }
  if (!needs_moments) return;
  faults.add({"resume",
              Allowable::fresh_state,
              kLostState,
              fmt::format("the job has {} behind it, and its optimizer has no moments",
                          counted(launch->start, "update")),
              {state.step + 1, file->header.rank, "", 0, "the moments kept", 1, 0}});
}

}  // namespace

void judge_restarts(const subject::Trace& trace, ThreadPool& pool, JobFaults& faults,
                    Findings& findings) {
  const subject::JobHistory& history = trace.history();
  int64_t judged = 0;
  int64_t compared = 0;
  for (const Restart& restart : history.restarts) {
    const int64_t values =
        restart.sources.empty() ? 0 : judge_restart(trace, restart, pool, faults);
    compared += values;
    judged += values > 0 ? 1 : 0;
    if (values == 0)
      findings.add(not_checked(name_of(restart), std::string(why_unchecked(trace, restart))));
  }
  for (const JobEvent& state : history.states) {
    const auto is_its = [&](const Restart& restart) { return restart.now.files == state.files; };
    if (std::none_of(history.restarts.begin(), history.restarts.end(), is_its))
      judge_declared_start(trace, state, faults);
  }
  if (history.restarts.empty()) findings.add({"restarts", "the trace shows none"});
  if (judged == 0) return;
  findings.checked.push_back(counted(judged, "restart"));
  if (CheckResult* resume = findings.find("resume"); resume == nullptr) {
    findings.checks.push_back(judge("resume", 0, 0, compared));
  } else {
    resume->compared += compared;
  }
}

}  // namespace optbench::verify
