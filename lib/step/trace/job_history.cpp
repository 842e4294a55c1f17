#include "lib/step/trace/job_history.h"

#include <deque>
#include <iterator>

#include "lib/step/trace/fingerprint.h"

namespace optbench::subject {
namespace {

using JobEventKind = JobEvent::Kind;

// Only so many of a launch's steps are compared. They show its path; exact sources are saves.
constexpr size_t kStepsKeptOfLaunch = 16;

struct Landmark {
  const JobEvent* moment;
  Fingerprint fingerprint;
  size_t run;
};

Fingerprint fingerprint_of(const JobEvent& moment,
                           TraceArray::When when = TraceArray::When::after) {
  const auto& [rank, path] = *moment.files.begin();
  return {TraceFile(path, moment.step, rank, {}), when};
}

// Goes through a folder's launches in order, and finds what each start or load continues from.
class RunFinder {
 public:
  // Returns the index of the launch's run. `moments` must be in order, and outlive the finder.
  size_t add_launch(const std::vector<JobEvent>& moments) {
    std::optional<size_t> run;
    for (const JobEvent& moment : moments) {
      if (moment.resumes() && !is_dummy_start(moment, moments)) {
        run = resume(moment, run);
      } else if (moment.kind != JobEventKind::start &&
                 (run || !is_dummy_start(moments[0], moments))) {
        // With no start state to compare, only a folder's first launch is known to be a new run.
        if (!run) run = origins_.empty() ? begin_run(moment) : last_run;
        Fingerprint fingerprint = fingerprint_of(moment);
        // A job may have loaded other weights since its last step.
        if (moment.kind != JobEventKind::end || !fingerprint.is_edited)
          landmarks_.push_back({&moment, std::move(fingerprint), *run});
      }
    }
    last_run = run.value_or(last_run);
    return last_run;
  }

  size_t last_run = 0;
  std::vector<Restart> restarts;

 private:
  // Whether a load follows this start's first step. PyTorch's distributed checkpoints make such a
  // dummy step, so that there is a state to load into.
  static bool is_dummy_start(const JobEvent& start, const std::vector<JobEvent>& moments) {
    return start.kind == JobEventKind::start &&
           std::any_of(moments.begin(), moments.end(), [&](const JobEvent& other) {
             return other.kind == JobEventKind::load && other.step == start.step + 1;
           });
  }

  size_t begin_run(const JobEvent& moment) {
    origins_.push_back(fingerprint_of(moment, TraceArray::When::before));
    // A job that began from a checkpoint may be restarted from the same one.
    if (moment.resumes() && origins_.back().has_moments())
      landmarks_.push_back({&moment, origins_.back(), origins_.size() - 1});
    return origins_.size() - 1;
  }

  size_t resume(const JobEvent& moment, std::optional<size_t> run) {
    const Fingerprint now = fingerprint_of(moment);
    std::vector<Likeness> likenesses;
    const Landmark* best = nullptr;
    std::pair<int64_t, double> highest{0, 0};
    for (const Landmark& landmark : landmarks_) {
      const Likeness& likeness =
          likenesses.emplace_back(likeness_of(now, landmark.fingerprint, origins_[landmark.run]));
      const std::pair rank{likeness.score, likeness.score > 0 ? 0 : likeness.closeness};
      if (rank >= highest && rank > std::pair<int64_t, double>{0, 0})
        std::tie(best, highest) = std::pair(&landmark, rank);
    }
    if (best == nullptr) return resume_unknown(moment, now, run);
    Restart& restart = restarts.emplace_back(Restart{moment, {}, highest.first > 0});
    for (size_t index = 0; index < landmarks_.size(); ++index) {
      const JobEvent& other = *landmarks_[index].moment;
      const bool is_as_good = restart.is_exact && other.step == best->moment->step &&
                              likenesses[index].score == highest.first;
      if (is_as_good || &other == best->moment) restart.sources.push_back(other);
    }
    std::stable_partition(restart.sources.begin(), restart.sources.end(),
                          [](const JobEvent& source) { return source.kind != JobEventKind::step; });
    return run.value_or(best->run);
  }

  size_t resume_unknown(const JobEvent& moment, const Fingerprint& now, std::optional<size_t> run) {
    // If the scheduler is as far on as an earlier one but the moments are zero, this is a restart
    // that loaded only its scheduler.
    const auto reached =
        std::find_if(landmarks_.rbegin(), landmarks_.rend(), [&](const auto& other) {
          return other.fingerprint.schedule_position >= now.schedule_position;
        });
    if (now.schedule_position > 1 && !now.has_moments() && reached != landmarks_.rend()) {
      restarts.push_back({moment,
                          {*reached->moment},
                          reached->fingerprint.schedule_position == now.schedule_position});
      return run.value_or(reached->run);
    }
    // Ranks that each hold their own tensors share nothing with those of another world size.
    const bool may_be_resharded =
        !landmarks_.empty() && landmarks_.back().fingerprint.world_size != now.world_size;
    if (now.has_moments() && (run || may_be_resharded)) {
      restarts.push_back({moment, {}, false});
      return run.value_or(last_run);
    }
    return run ? *run : begin_run(moment);
  }

  std::deque<Fingerprint> origins_;  // the state that each run began with
  std::vector<Landmark> landmarks_;
};

// Keeps kStepsKeptOfLaunch evenly spaced steps, including the first and the last.
void thin_out(std::vector<JobEvent>& steps) {
  if (steps.size() <= kStepsKeptOfLaunch) return;
  std::vector<JobEvent> kept;
  for (size_t turn = 0; turn < kStepsKeptOfLaunch; ++turn)
    kept.push_back(steps[turn * (steps.size() - 1) / (kStepsKeptOfLaunch - 1)]);
  steps = std::move(kept);
}

}  // namespace

std::vector<size_t> JobHistory::assign_runs(const TraceFiles& steps) {
  std::vector<std::vector<JobEvent>> moments(launches_->size() + 1);
  for (const auto& [step, files] : steps)
    moments[number_at(step)].push_back({step, JobEventKind::step, files});
  const bool has_unlogged_steps = !moments.front().empty();
  std::for_each(moments.begin(), moments.end(), &thin_out);
  for (const JobEvent& state : states) moments[number_at(state.step_in_launch())].push_back(state);

  std::vector<size_t> runs(moments.size(), 0);
  if (std::ranges::count_if(states, &JobEvent::resumes) >= (has_unlogged_steps ? 1 : 2)) {
    RunFinder finder;
    for (size_t number = 0; number < moments.size(); ++number) {
      std::ranges::sort(moments[number], {},
                        [](const JobEvent& event) { return std::pair(event.step, event.kind); });
      runs[number] = finder.add_launch(moments[number]);
    }
    restarts = std::move(finder.restarts);
  }
  // A watched launch that left only a log shows no tie to an earlier run, whose verdict must not
  // pass for its own. RunFinder's numbers are all below the count of launches.
  for (size_t number = 1; number < moments.size(); ++number) {
    if (moments[number].empty() && (*launches_)[number - 1].watch != 0)
      runs[number] = moments.size() + number;
  }
  // With nothing before the first log, number 0 must not count as a run.
  if (moments.front().empty() && runs.size() > 1) runs[0] = runs[1];
  return runs;
}

std::vector<JobHistory> JobHistory::runs_in(const std::filesystem::path& folder,
                                            const TraceFiles& steps) {
  // In a job that is still running, each file is then sure to be of a launch whose log was read.
  JobHistory all;
  all.states = states_in(folder);
  all.launches_ = std::make_shared<std::vector<Launch>>(launches_in(folder));
  const std::vector<size_t> runs = all.assign_runs(steps);

  std::vector<JobHistory> histories;
  for (auto last = runs.begin(); last != runs.end(); ++last) {
    if (std::find(last + 1, runs.end(), *last) != runs.end()) continue;
    JobHistory& own = histories.emplace_back();
    own.launches_ = all.launches_;
    own.is_included_.clear();
    for (const size_t run : runs) own.is_included_.push_back(run == *last);
    std::ranges::copy_if(all.restarts, std::back_inserter(own.restarts),
                         [&](const Restart& r) { return own.includes(r.now.step_in_launch()); });
    std::ranges::copy_if(all.states, std::back_inserter(own.states), [&](const JobEvent& state) {
      return own.includes(state.step_in_launch());
    });
  }
  for (JobHistory& history : histories) history.other_runs = std::ssize(histories) - 1;
  return histories;
}

size_t JobHistory::number_at(int64_t step) const {
  const auto next = std::ranges::upper_bound(*launches_, step, {}, &Launch::first_step);
  return static_cast<size_t>(next - launches_->begin());
}

bool JobHistory::includes(int64_t step) const { return is_included_[number_at(step)]; }

const Launch* JobHistory::launch_at(int64_t step) const {
  return number_at(step) == 0 ? nullptr : &(*launches_)[number_at(step) - 1];
}

std::vector<const Launch*> JobHistory::launches() const {
  std::vector<const Launch*> included;
  for (const Launch& launch : *launches_) {
    if (includes(launch.first_step)) included.push_back(&launch);
  }
  return included;
}

}  // namespace optbench::subject
