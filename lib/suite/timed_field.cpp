#include "lib/suite/timed_field.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <deque>
#include <map>
#include <utility>

#include "lib/bench/roofline.h"
#include "lib/bench/rounds.h"
#include "lib/bench/throttling.h"
#include "lib/comm/threads.h"
#include "lib/core/errors.h"
#include "lib/core/host.h"
#include "lib/suite/timed_ranks.h"

namespace optbench::suite {
namespace {

// A step on cold caches is short, so one sample is the mean of several.
constexpr int kFlushedStepsPerSample = 5;

// A step that does nothing is fast, and must not be given a figure.
void require_honest_steps(const bench::Timing& timing, const std::vector<float>& first,
                          const std::vector<float>& last) {
  if (std::any_of(timing.samples.begin(), timing.samples.end(),
                  [](const bench::Sample& sample) { return sample.step.skipped; }))
    throw std::runtime_error("a timed step was skipped, since its gradients are not finite");
  if (std::equal(first.begin(), first.end(), last.begin(), last.end(),
                 [](float a, float b) { return a == b || (std::isnan(a) && std::isnan(b)); }))
    throw std::runtime_error("the timed steps changed no weight and no moment");
  if (!std::all_of(timing.samples.begin(), timing.samples.end(), [](const bench::Sample& sample) {
        return sample.step.seconds > 0 && std::isfinite(sample.step.seconds);
      }))
    throw std::runtime_error("it gave a time that is not above zero");
}

}  // namespace

struct TimedField::Device {
  bench::Roofline roofline;
  std::function<bool()> is_throttled;
};

bool TimedField::everywhere(bool holds) const {
  if (!options_.job) return holds;
  const std::vector<int> all =
      comm::gather_values(*options_.job, "a turn of the timing", holds ? 1 : 0);
  return std::find(all.begin(), all.end(), 0) == all.end();
}

// What leaves other processes or threads waiting ends the run; anything else only its case.
void TimedField::attempt(Entry& entry, const std::function<void()>& work) const {
  if (entry.has_failed) return;
  try {
    work();
  } catch (const std::exception& error) {
    if (dynamic_cast<const comm::LostRank*>(&error) != nullptr ||
        (options_.job && entry.result->test->config.has_ranks()))
      throw;
    entry.has_failed = true;
    const bool cannot = dynamic_cast<const subject::Unsupported*>(&error) != nullptr;
    entry.result->status = cannot ? Status::skip : Status::error;
    entry.result->reason = "not timed: " + cause_of(error);
  }
}

void TimedField::add(CaseResult& result, std::shared_ptr<subject::Interpreter> python) {
  const Case& test = *result.test;
  Entry& entry = entries_.emplace_back(Entry{&result, options_});
  entry.options.python = std::move(python);
  const comm::Group& job = options_.job;
  const bool takes_part = !job || job->rank() < test.config.mesh.world();
  const comm::Group world =
      job ? job->split("the world", takes_part ? 0 : -1, job->rank()) : nullptr;
  attempt(entry, [&] {
    if (!takes_part) return;
    if (!test.config.has_ranks()) {
      entry.timed = make_timed_case(test, entry.options);
    } else {
      entry.timed = job ? make_timed_rank(test, entry.options, world)
                        : make_timed_threads(test, entry.options);
    }
    entry.timed->setup.timing.first_round = next_round_;
    entry.first_state = entry.timed->sample_state();
  });
  if (everywhere(!entry.has_failed)) {
    has_newcomer_ = true;
  } else {
    entries_.pop_back();
  }
}

subject::StepTimes TimedField::step_of(Entry& entry, Device* device, bool flushes,
                                       bool& throttled) const {
  subject::StepTimes times;
  if (entry.timed) attempt(entry, [&] { entry.timed->reset(); });
  if (device != nullptr && flushes) device->roofline.flush_caches();
  const auto is_throttled = [&] {
    return device != nullptr && device->is_throttled && device->is_throttled();
  };
  is_throttled();  // forgets what came before
  everywhere(true);
  // Another process's work would share the GPU with the delay, not follow it.
  if (device != nullptr && !entry.result->test->config.is_foreign())
    device->roofline.delay_device();
  if (entry.timed) attempt(entry, [&] { times = entry.timed->step(); });
  throttled = !everywhere(!is_throttled()) || throttled;
  return times;
}

subject::StepTimes TimedField::roofline_of(Entry& entry, Device* device, bool flushes,
                                           ThreadPool& pool) const {
  if (device != nullptr && flushes) device->roofline.flush_caches();
  everywhere(true);
  const double own =
      device == nullptr ? 0 : device->roofline.seconds_for(entry.timed->setup.traffic, pool);
  if (!options_.job) return {own};
  const std::vector<double> all = comm::gather_values(*options_.job, "the ranks' rooflines", own);
  return {*std::max_element(all.begin(), all.end())};
}

void TimedField::run_rounds(int rounds, const std::function<void(int round)>& on_round) {
  if (!std::exchange(has_newcomer_, false)) return;
  std::map<std::string, double> most_bytes;
  for (const Entry& entry : entries_) {
    if (!entry.timed) continue;
    double& most = most_bytes[entry.timed->setup.backend];
    most = std::max(most, entry.timed->setup.traffic.bytes());
  }
  std::map<std::string, std::unique_ptr<Device>> devices;
  for (const auto& [name, bytes] : most_bytes) {
    CaseConfig config;
    config.backend = name == "cpu" ? "cpu" : "auto";
    config.threads = 1;
    const std::shared_ptr<backend::Backend> backend = options_.make_backend(config);
    if (backend->describe().backend != name) continue;
    devices[name].reset(new Device{{backend, bytes}, bench::watch_throttling(backend->describe())});
  }

  std::vector<bench::Contender> contenders;
  std::deque<ThreadPool> pools;
  std::deque<bool> throttled;
  for (Entry& entry : entries_) {
    Device* const device = entry.timed ? devices[entry.timed->setup.backend].get() : nullptr;
    const bool flushes =
        !everywhere(device == nullptr || !device->roofline.needs_flush(entry.timed->setup.traffic));
    const int steps = flushes ? kFlushedStepsPerSample : 1;
    if (entry.timed) {
      entry.timed->setup.timing.flushes_caches = flushes;
      entry.timed->setup.timing.steps_per_sample = steps;
    }
    ThreadPool& pool = pools.emplace_back(entry.timed ? entry.timed->setup.threads : 1);
    bool& flag = throttled.emplace_back();
    contenders.push_back(
        {steps, [=, this, &entry, &flag] { return step_of(entry, device, flushes, flag); }});
    contenders.push_back(
        {steps, [=, this, &entry, &pool] { return roofline_of(entry, device, flushes, pool); }});
  }
  for (int round = 0; round < rounds; ++round) {
    on_round(round);
    const std::vector<subject::StepTimes> means = bench::run_round(contenders, next_round_++);
    size_t index = 0;
    for (Entry& entry : entries_) {
      const bench::Sample sample{means[2 * index], means[2 * index + 1].seconds,
                                 std::exchange(throttled[index], false)};
      if (entry.timed) entry.timed->setup.timing.samples.push_back(sample);
      ++index;
    }
  }
}

void TimedField::release(const std::function<bool(const CaseResult&)>& leaves) {
  entries_.remove_if([&](Entry& entry) {
    if (!leaves(*entry.result)) return false;
    if (!entry.timed) return true;
    std::vector<float> last_state;
    attempt(entry, [&] { last_state = entry.timed->sample_state(); });
    if (entry.has_failed) return true;
    const bench::Timing& timing = entry.timed->setup.timing;
    try {
      require_honest_steps(timing, entry.first_state, last_state);
      entry.result->timing = timing;
      for (std::string& warning : timing.warnings())
        entry.result->findings.warnings.push_back(std::move(warning));
    } catch (const std::runtime_error& error) {
      entry.result->status = Status::error;
      entry.result->reason = std::string("not timed: ") + error.what();
    }
    return true;
  });
}

}  // namespace optbench::suite
