#include "lib/run/timing/interleaved_timer.h"

#include <algorithm>
#include <cmath>
#include <deque>
#include <map>
#include <utility>

#include "lib/bench/calibration.h"
#include "lib/bench/roofline.h"
#include "lib/bench/rounds.h"
#include "lib/bench/throttling.h"
#include "lib/comm/threads.h"
#include "lib/core/host/host.h"
#include "lib/suite/timed_checks.h"

namespace optbench::run {
namespace {

// Where rounds are quick, more of them narrow a gate's ranges and span more of the machine's drift.
// More steps in a round would not: the calibrations are as noisy as the steps.
constexpr int kFewestAutoRounds = 21;
constexpr int kMostAutoRounds = 501;
constexpr std::chrono::seconds kAutoTime{15};

// A step that does nothing is fast, and must not be given a figure. Gives empty for a real step.
std::string why_invalid(const subject::StepTimes& times, const std::vector<float>& before,
                        const std::vector<float>& after) {
  if (times.skipped) return "a timed step was skipped, since its gradients are not finite";
  if (!(times.seconds > 0 && std::isfinite(times.seconds)))
    return "it gave a time that is not above zero";
  bool has_changed = false;
  for (size_t index = 0; index < after.size(); ++index) {
    if (!std::isfinite(before.at(index))) continue;
    if (!std::isfinite(after[index])) return "a timed step left state that is not finite";
    has_changed = has_changed || after[index] != before[index];
  }
  return has_changed ? "" : "a timed step changed no weight and no moment";
}

}  // namespace

struct InterleavedTimer::Device {
  Device(const std::shared_ptr<backend::Backend>& backend, double most_bytes)
      : roofline(backend, most_bytes), is_throttled(bench::watch_throttling(backend->describe())) {}

  bench::Roofline roofline;
  std::function<bool()> is_throttled;
};

bool InterleavedTimer::on_all_processes(bool holds) const {
  if (!options_.mpi_world) return holds;
  const std::vector<int> all =
      comm::gather_values(*options_.mpi_world, "a turn of the timing", holds ? 1 : 0);
  return std::find(all.begin(), all.end(), 0) == all.end();
}

// What leaves other processes or threads waiting ends the run; anything else only its case.
void InterleavedTimer::attempt(Entry& entry, const std::function<void()>& work) const {
  if (entry.has_failed) return;
  try {
    work();
  } catch (const std::exception& error) {
    if (dynamic_cast<const comm::LostRank*>(&error) != nullptr ||
        (options_.mpi_world && entry.result->test->config.has_ranks()))
      throw;
    entry.has_failed = true;
    const bool cannot = dynamic_cast<const subject::Unsupported*>(&error) != nullptr;
    entry.result->status = cannot ? Status::skip : Status::error;
    entry.result->reason = "not timed: " + cause_of(error);
  }
}

void InterleavedTimer::add(CaseResult& result, std::shared_ptr<subject::Interpreter> python) {
  // A dynamic scale starts with some room below where the check left it, since the gradients are
  // made only once.
  double scale = result.findings.final_loss_scale;
  if (options_.mpi_world)
    scale = comm::gather_values(*options_.mpi_world, "the loss scale", scale).front();
  Entry& entry = entries_.emplace_back(Entry{&result, *result.test, options_});
  Case& test = entry.test;
  test.config.initial_loss_scale = std::max(scale / 4, test.config.loss_scaling.min_scale);
  entry.options.python = std::move(python);
  const comm::Group& job = options_.mpi_world;
  const bool takes_part = !job || job->rank() < test.config.mesh.world();
  const comm::Group world =
      job ? job->split("the world", takes_part ? 0 : -1, job->rank()) : nullptr;
  attempt(entry, [&] {
    if (!takes_part) return;
    const bool has_ranks = test.config.has_ranks();
    entry.timed = has_ranks && !job
                      ? make_timed_threads(test, entry.options)
                      : make_timed_case(test, entry.options, has_ranks ? world : nullptr);
    entry.timed->setup.timing.first_round = next_round_;
    entry.timed->setup.timing.processor = processor_name();
    entry.timed->setup.timing.calibration = bench::kCalibrationVersion;
    entry.timed->setup.timing.threads = entry.timed->setup.threads;
    entry.state = entry.timed->sample_state();
  });
  if (on_all_processes(!entry.has_failed)) {
    has_newcomer_ = true;
  } else {
    entries_.pop_back();
  }
}

subject::StepTimes InterleavedTimer::step_of(Entry& entry, Device* device, bool flushes,
                                             bool& throttled) const {
  subject::StepTimes times;
  if (entry.timed) attempt(entry, [&] { entry.timed->reset(); });
  if (device != nullptr && flushes) device->roofline.flush_caches();
  const auto is_throttled = [&] {
    return device != nullptr && device->is_throttled && device->is_throttled();
  };
  is_throttled();  // forgets what came before
  on_all_processes(true);
  // A Python subject makes the same delay itself: its work would share the GPU with this one.
  if (device != nullptr && entry.test.config.tests_library()) device->roofline.delay_device();
  if (entry.timed) attempt(entry, [&] { times = entry.timed->step(); });
  throttled = !on_all_processes(!is_throttled()) || throttled;
  if (!entry.timed) return times;
  attempt(entry, [&] {
    const std::vector<float> before = std::exchange(entry.state, entry.timed->sample_state());
    if (entry.invalid_because.empty())
      entry.invalid_because = why_invalid(times, before, entry.state);
  });
  return times;
}

subject::StepTimes InterleavedTimer::roofline_of(Entry& entry, Device* device, bool flushes,
                                                 ThreadPool& pool) const {
  if (device != nullptr && flushes) device->roofline.flush_caches();
  on_all_processes(true);
  const double own =
      device == nullptr ? 0 : device->roofline.seconds_for(entry.timed->setup.traffic, pool);
  if (!options_.mpi_world) return {own};
  const std::vector<double> all =
      comm::gather_values(*options_.mpi_world, "the ranks' rooflines", own);
  return {*std::max_element(all.begin(), all.end())};
}

InterleavedTimer::Devices InterleavedTimer::open_devices() const {
  std::map<std::string, double> most_bytes;
  for (const Entry& entry : entries_) {
    if (!entry.timed) continue;
    double& most = most_bytes[entry.timed->setup.backend];
    most = std::max(most, entry.timed->setup.traffic.bytes());
  }
  Devices devices;
  for (const auto& [name, bytes] : most_bytes) {
    CaseConfig config;
    config.backend = name == "cpu" ? "cpu" : "auto";
    config.threads = 1;
    const std::shared_ptr<backend::Backend> backend = options_.make_backend(config);
    if (backend->describe().backend != name) continue;
    devices[name] = std::make_unique<Device>(backend, bytes);
  }
  return devices;
}

void InterleavedTimer::run_rounds(int rounds, const std::function<void(int round)>& on_round) {
  if (!std::exchange(has_newcomer_, false)) return;
  Devices devices = open_devices();
  std::vector<bench::Contender> contenders;
  std::deque<ThreadPool> pools;
  std::deque<bool> throttled;
  for (Entry& entry : entries_) {
    Device* const device = entry.timed ? devices[entry.timed->setup.backend].get() : nullptr;
    const bool flushes = !on_all_processes(
        device == nullptr || !device->roofline.needs_flush(entry.timed->setup.traffic));
    if (entry.timed) entry.timed->setup.timing.flushes_caches = flushes;
    ThreadPool& pool = pools.emplace_back(entry.timed ? entry.timed->setup.threads : 1);
    bool& flag = throttled.emplace_back();
    contenders.emplace_back([this, &entry, &pool] {
      on_all_processes(true);
      const bool is_cpu = entry.timed && entry.timed->setup.backend == "cpu";
      return subject::StepTimes{
          is_cpu ? bench::arithmetic_seconds(entry.timed->setup.timing.elements, pool) : 0};
    });
    contenders.emplace_back(
        [=, this, &entry, &flag] { return step_of(entry, device, flushes, flag); });
    contenders.emplace_back(
        [=, this, &entry, &pool] { return roofline_of(entry, device, flushes, pool); });
  }
  const comm::Clock::time_point start = comm::Clock::now();
  const auto goes_on = [&](int round) {
    if (rounds > 0) return round < rounds;
    return round < kFewestAutoRounds ||
           (round < kMostAutoRounds && on_all_processes(comm::Clock::now() - start < kAutoTime));
  };
  for (int round = 0; goes_on(round); ++round) {
    on_round(round);
    const std::vector<subject::StepTimes> turns = bench::run_round(contenders, next_round_++);
    size_t index = 0;
    for (Entry& entry : entries_) {
      const bench::Sample sample{turns[3 * index + 1], turns[3 * index + 2].seconds,
                                 std::exchange(throttled[index], false), turns[3 * index].seconds};
      if (entry.timed) entry.timed->setup.timing.samples.push_back(sample);
      ++index;
    }
  }
}

void InterleavedTimer::release(const std::function<bool(const CaseResult&)>& leaves) {
  entries_.remove_if([&](Entry& entry) {
    if (!leaves(*entry.result)) return false;
    if (!entry.timed || entry.has_failed) return true;
    CaseResult& result = *entry.result;
    if (!entry.invalid_because.empty()) {
      result.status = suite::has_edge_values(entry.test.config) ? Status::skip : Status::error;
      result.reason = "not timed: " + entry.invalid_because;
      return true;
    }
    for (std::string& warning : result.timing.emplace(entry.timed->setup.timing).warnings())
      result.findings.warnings.push_back(std::move(warning));
    return true;
  });
}

}  // namespace optbench::run
