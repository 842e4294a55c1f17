#include "lib/step/trace/trace_search.h"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <re2/re2.h>

#include "lib/core/text.h"

namespace optbench::subject {
namespace {

namespace fs = std::filesystem;

// A start may be followed by a dummy step and a load, and its lr is judged on three steps.
constexpr int64_t kStepsThatSettleRestart = 4;
// Some faults show only against the steps before them.
constexpr ptrdiff_t kStepsSeenAgain = 4;

// One optimizer's folder.
struct RecordedFolder {
  explicit RecordedFolder(fs::path folder)
      : path(std::move(folder)), files(trace_files(path)), runs(JobHistory::runs_in(path, files)) {}

  fs::path path;
  TraceFiles files;
  std::vector<JobHistory> runs;
};

bool holds_trace(const fs::path& folder) {
  return !trace_files(folder).empty() || !states_in(folder).empty() || has_logs(folder);
}

bool is_part_of_job(const fs::path& folder) {
  static const RE2 pattern(R"((optimizer|unrecorded)-\d+)");
  return RE2::FullMatch(folder.filename().string(), pattern);
}

std::vector<fs::path> folders_in(const fs::path& place) {
  std::vector<fs::path> inner;
  std::error_code ignored;
  for (const auto& entry : fs::directory_iterator(place, ignored)) {
    if (entry.is_directory(ignored)) inner.push_back(entry.path());
  }
  std::ranges::sort(inner);
  return inner;
}

// The folders of a job that hold a trace, its own first.
std::vector<fs::path> parts_of_job(const fs::path& folder) {
  std::vector<fs::path> parts = folders_in(folder);
  std::erase_if(parts, [](const fs::path& inner) { return !is_part_of_job(inner); });
  // A shorter name comes first, so that optimizer-10 follows optimizer-9.
  std::ranges::stable_sort(parts, {}, [](const fs::path& part) { return part.native().size(); });
  parts.insert(parts.begin(), folder);
  std::erase_if(parts, [](const fs::path& part) { return !holds_trace(part); });
  return parts;
}

std::vector<RecordedFolder> read_job(const fs::path& folder) {
  const std::vector<fs::path> parts = parts_of_job(folder);
  return {parts.begin(), parts.end()};
}

int64_t newest_watch_of(const std::vector<RecordedFolder>& job) {
  int64_t newest = 0;
  for (const RecordedFolder& folder : job) {
    for (const JobHistory& run : folder.runs) {
      for (const Launch* launch : run.launches()) newest = std::max(newest, launch->watch);
    }
  }
  return newest;
}

bool has_launch_of(const JobHistory& run, int64_t watch) {
  return watch != 0 && std::ranges::count(run.launches(), watch, &Launch::watch) > 0;
}

// With `takes_unwatched`, a folder's last run is also taken if its last launch was not watched.
std::vector<Trace> chosen_runs(const std::vector<RecordedFolder>& job, int64_t watch,
                               bool takes_unwatched, const Variants& variants) {
  std::vector<Trace> traces;
  std::vector<std::string> old_folders;
  for (const RecordedFolder& folder : job) {
    std::vector<const JobHistory*> chosen;
    for (const JobHistory& run : folder.runs) {
      const bool is_unwatched = run.launches().empty() || run.launches().back()->watch == 0;
      if (has_launch_of(run, watch) ||
          (takes_unwatched && is_unwatched && &run == &folder.runs.back()))
        chosen.push_back(&run);
    }
    if (chosen.empty()) old_folders.push_back(folder.path.string());
    const int64_t others = std::ssize(folder.runs) - std::ssize(chosen);
    for (size_t index = 0; index < chosen.size(); ++index) {
      Trace& trace = traces.emplace_back(folder.path, variants, folder.files, *chosen[index]);
      if (chosen.size() > 1) trace.name += fmt::format(" (run {})", index + 1);
      if (others > 0)
        trace.left_out.emplace_back(
            counted(others, "earlier run") + " in the folder",
            watch == 0 ? "only the last is judged" : "only the newest watch's are judged");
    }
  }
  for (Trace& trace : traces) {
    if (!old_folders.empty())
      trace.left_out.emplace_back(fmt::format("{}", fmt::join(old_folders, " and ")),
                                  "the newest watch recorded nothing there");
  }
  return traces;
}

// The run's steps from `first` on, up to one that a rank of its last launch has yet to write.
TraceFiles whole_steps(const TraceFiles& files, const JobHistory& run, int64_t first) {
  TraceFiles steps;
  const Launch* running = run.launches().back();
  for (auto step = files.lower_bound(first); step != files.end(); ++step) {
    const Launch* launch = run.launch_at(step->first);
    if (launch == nullptr || !run.includes(step->first)) continue;
    if (std::ssize(step->second) >= launch->world_size) {
      steps.insert(*step);
    } else if (launch == running) {
      break;
    }
  }
  return steps;
}

void hold_back_young_restarts(JobHistory& run) {
  const Launch* running = run.launches().back();
  const int64_t last = running->steps.empty() ? 0 : running->steps.back().step;
  std::erase_if(run.restarts, [&](const Restart& restart) {
    return run.launch_at(restart.now.step_in_launch()) == running &&
           last < restart.now.step + kStepsThatSettleRestart;
  });
}

}  // namespace

std::vector<Trace> find_traces(const std::vector<std::string>& places, const Variants& variants) {
  std::vector<Trace> traces;
  for (const std::string& place : places) {
    std::vector<fs::path> jobs = folders_in(place);
    std::erase_if(jobs, &is_part_of_job);
    jobs.insert(jobs.begin(), place);
    const size_t found = traces.size();
    for (const fs::path& folder : jobs) {
      const std::vector<RecordedFolder> job = read_job(folder);
      for (Trace& trace : chosen_runs(job, newest_watch_of(job), true, variants))
        traces.push_back(std::move(trace));
    }
    // The constructor throws, and says what the place lacks.
    if (traces.size() == found) traces.emplace_back(place, variants);
  }
  return traces;
}

bool has_traces(const fs::path& place) {
  std::vector<fs::path> jobs = folders_in(place);
  jobs.push_back(place);
  return std::ranges::any_of(jobs, [](const fs::path& job) { return !parts_of_job(job).empty(); });
}

int64_t newest_watch_in(const fs::path& folder) {
  int64_t newest = 0;
  for (const fs::path& part : parts_of_job(folder)) {
    for (const Launch& launch : launches_in(part)) newest = std::max(newest, launch.watch);
  }
  return newest;
}

std::vector<Trace> traces_of_watch(const fs::path& folder, int64_t watch,
                                   const Variants& variants) {
  return chosen_runs(read_job(folder), watch, false, variants);
}

std::vector<Trace> GrowingTraces::news() {
  std::vector<Trace> traces;
  // If a file cannot be read just now, the next call begins where this one did.
  auto progress = progress_;
  for (RecordedFolder& folder : read_job(folder_)) {
    for (JobHistory& run : folder.runs) {
      if (!has_launch_of(run, watch_)) continue;
      Progress& done = progress[{folder.path, run.launches().front()->first_step}];
      TraceFiles steps = whole_steps(folder.files, run, done.first_step);
      if (!steps.empty()) {
        done.first_step =
            std::prev(steps.end(), std::min(std::ssize(steps), kStepsSeenAgain))->first;
        done.last_step = steps.rbegin()->first;
      }
      size_t records = static_cast<size_t>(done.last_step) + run.states.size();
      for (const Launch* launch : run.launches())
        records += launch->steps.size() + launch->errors.size();
      if (std::exchange(done.records, records) == records) continue;
      hold_back_young_restarts(run);
      traces.emplace_back(folder.path, variants_, std::move(steps), std::move(run)).is_growing =
          true;
    }
  }
  progress_ = std::move(progress);
  return traces;
}

}  // namespace optbench::subject
