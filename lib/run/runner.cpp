#include "lib/run/runner.h"

#include <fmt/format.h>

#include <atomic>
#include <mutex>

#include "lib/comm/threads.h"
#include "lib/core/errors.h"
#include "lib/core/host/host.h"
#include "lib/core/text.h"
#include "lib/run/drift_verdict.h"
#include "lib/run/judge.h"
#include "lib/run/planting.h"
#include "lib/step/trace/trace_format.h"

namespace optbench::run {
namespace {

namespace fs = std::filesystem;
using comm::Clock;

CaseResult blank_result(const Case& test) {
  CaseResult result;
  result.test = &test;
  result.resolved = test.values;
  result.resolved["steps"] = std::to_string(test.steps);
  result.resolved["microbatches"] = std::to_string(test.config.batching().microbatches);
  result.repro = suite::command_for(test, result.resolved);
  return result;
}

// Keeps what was learnt of how the case ran, and drops any verdict.
void end_in_error(CaseResult& result, std::string reason) {
  result.status = Status::error;
  result.reason = std::move(reason);
  result.findings = {};
  result.digest.reset();
}

void end_in_skip(CaseResult& result, std::string reason) {
  end_in_error(result, std::move(reason));
  result.status = Status::skip;
}

// For a case whose own steps have been judged.
void conclude(const RunOptions& options, const ProgressListener& progress, CaseResult& result) {
  settle_drift(options, progress, result);
  settle_verdict(result);
}

// One rank's part in a case. If the case cannot start here, it gives false on all ranks, and the
// result has the reason. If it throws, the world must be aborted.
bool run_rank_of_case(const Case& test, const RunOptions& options, const comm::Group& world,
                      const ProgressListener& progress, CaseResult& result) {
  std::unique_ptr<Rig> rig;
  try {
    rig = make_rig(test, options, world);
  } catch (const InputError& error) {
    result.reason = error.what();
  } catch (const ResourceError& error) {
    result.reason = error.what();
  }
  if (rig) judge(*rig, progress, result);
  return rig != nullptr;
}

void run_on_thread_ranks(const Case& test, const RunOptions& options, ResultSink& sink,
                         CaseResult& result) {
  // A lost rank outlives this call, so the ranks work on copies.
  struct Shared {
    Case test;
    RunOptions options;
    CaseResult blank;
    CaseResult first = {};
    bool has_run = false;
    std::atomic<int64_t> step = 0;
    std::atomic<double> done = 0;
  };
  const std::shared_ptr<Shared> shared(new Shared{test, options, result});
  shared->blank.test = &shared->test;
  const auto body = [shared](const comm::Group& world) {
    CaseResult own = shared->blank;
    const auto progress = [&](int64_t step, double done) {
      if (world->rank() != 0) return;
      shared->step = step;
      shared->done = done;
    };
    const bool has_run = run_rank_of_case(shared->test, shared->options, world, progress, own);
    if (world->rank() != 0) return;
    shared->first = std::move(own);
    shared->has_run = has_run;
  };
  comm::run_on_threads(test.config.ranks(), body, options.timeout, [&] {
    if (shared->step > 0) sink.progress(shared->step, shared->done);
  });
  result = std::move(shared->first);
  result.test = &test;
  if (shared->has_run) conclude(options, std::bind_front(&ResultSink::progress, &sink), result);
}

void run_alone(const Case& test, const RunOptions& options, const ProgressListener& progress,
               CaseResult& result) {
  try {
    judge(*make_rig(test, options, nullptr), progress, result);
    conclude(options, progress, result);
  } catch (const subject::Unsupported& refusal) {
    end_in_skip(result, refusal.what());
  } catch (const std::exception& error) {
    end_in_error(result, cause_of(error));
  }
}

// The case takes the job's first ranks. The others cannot know how long it needs, so rank 0 tells
// them now and then that it is alive.
void run_in_job(const Case& test, const RunOptions& options, ResultSink& sink, CaseResult& result) {
  comm::Communicator& job = *options.mpi_world;
  const int ranks = test.config.ranks();
  if (ranks > job.size())
    return end_in_skip(result,
                       fmt::format("it needs {} ranks, and the job has {}", ranks, job.size()));
  const bool is_idle = job.rank() >= ranks;
  const comm::Group world = job.split("the world", is_idle ? -1 : 0, job.rank());
  const comm::Group waiting =
      job.split("the idle ranks", is_idle || job.rank() == 0 ? 0 : -1, job.rank());
  const auto has_ended = [&](bool ended) {
    uint32_t flag = ended ? 1 : 0;
    waiting->all_reduce("the wait for a case", &flag, 1, comm::Reduction::max_uint32);
    return flag != 0;
  };
  if (is_idle) {
    while (!has_ended(false)) {
    }
    return;
  }
  Clock::time_point told = Clock::now();
  const auto progress = [&](int64_t step, double done) {
    sink.progress(step, done);
    if (job.rank() != 0 || Clock::now() - told < options.timeout / 8) return;
    has_ended(false);
    told = Clock::now();
  };
  if (test.config.has_ranks()) {
    // Every rank runs the drift probes, so that none waits in a collective for longer than another.
    if (run_rank_of_case(test, options, world, progress, result))
      conclude(options, progress, result);
  } else {
    run_alone(test, options, progress, result);
  }
  if (job.rank() == 0) has_ended(true);
}

// Why the case must be skipped, if it asks another subject for what only the library is driven
// through. Otherwise empty.
std::string library_only_feature(const CaseConfig& config) {
  if (config.tests_library()) return "";
  if (config.has_ranks())
    return "only optbench is driven over ranks; record a trace of the job instead";
  if (config.fp8_param_gather) return "only optbench is driven with FP8 parameters";
  if (config.low_memory)
    return "--low-memory replays the reference's bits, which only optbench has";
  if (config.reload == subject::Reload::state_dict)
    return "only optbench reloads from a state dict";
  return "";
}

void run_case(const Case& test, const RunOptions& options, ResultSink& sink, CaseResult& result) {
  const std::string obstacle = library_only_feature(test.config);
  if (!obstacle.empty()) return end_in_skip(result, obstacle);
  try {
    if (options.mpi_world) return run_in_job(test, options, sink, result);
    if (test.config.has_ranks()) return run_on_thread_ranks(test, options, sink, result);
    run_alone(test, options, std::bind_front(&ResultSink::progress, &sink), result);
  } catch (const std::exception& error) {
    result.lost_rank = ends_the_run(error, options);
    end_in_error(result, abort_for(error, options));
  }
}

// All ranks of a job run all three, whatever rank 0 has seen so far.
void run_with_controls(const Case& test, const RunOptions& options, ResultSink& sink,
                       CaseResult& result) {
  const std::array others{control_of(test), usual_test_of(test)};
  std::array results{blank_result(others[0]), blank_result(others[1])};
  run_case(test, options, sink, result);
  for (size_t index = 0; index < others.size() && !result.lost_rank; ++index) {
    run_case(others.at(index), options, sink, results.at(index));
    result.lost_rank = results.at(index).lost_rank;
  }
  settle_fault(results[0], results[1], result);
}

fs::path trace_folder(const RunOptions& options, size_t index, size_t count) {
  if (options.trace.empty() || count == 1) return options.trace;
  return options.trace / fmt::format("case-{:04}", index + 1);
}

CaseResult run_whole_case(const Case& test, fs::path trace, const RunOptions& options,
                          ResultSink& sink) {
  const Clock::time_point start = Clock::now();
  CaseResult result = blank_result(test);
  result.trace = std::move(trace);
  (test.config.fault == nullptr ? run_case : run_with_controls)(test, options, sink, result);
  const bool needs_python = subject::is_python_subject(test.config.subject) ||
                            (test.model && !test.model->architecture.empty());
  if (needs_python && options.python->program() != subject::Interpreter().program())
    result.repro += " --subject-python " + suite::shell_word(options.python->program());
  if (test.config.has_ranks() && options.nccl == NcclUse::always) {
    result.repro += " --comm nccl";
  } else if (test.config.has_ranks() && result.tested && result.tested->communicator != "threads") {
    result.repro += " --comm " + result.tested->communicator;
  }
  if (test.config.has_ranks() && result.tested && options.mpi_world)
    result.repro = fmt::format("mpirun -n {} {}", test.config.ranks(), result.repro);
  result.seconds = comm::Seconds(Clock::now() - start).count();
  return result;
}

// Whether the case is small, and shares nothing with another: no child process, GPU, trace or
// ranks.
bool can_run_beside_others(const Case& test) {
  // Each then takes well under 100 MiB.
  constexpr int64_t kMostElements = int64_t{1} << 20;
  const CaseConfig& config = test.config;
  return test.model->elements() <= kMostElements && config.tests_library() && !config.has_ranks() &&
         !config.replay && config.fault == nullptr && !wants_gpu(config);
}

// The result that --resume found for the case, or else that of running it now.
CaseResult result_of(const std::vector<Case>& cases, size_t position, int threads,
                     const RunOptions& options, ResultSink& progress, ResultSink& sink) {
  if (std::optional<CaseResult> earlier = resumed_result(cases[position], options)) return *earlier;
  Case test = cases[position];
  if (test.config.threads == 0) test.config.threads = threads;
  CaseResult result =
      run_whole_case(test, trace_folder(options, position, cases.size()), options, progress);
  result.test = &cases[position];
  sink.save_case(result);
  return result;
}

// Runs the cases after the last result, up to `end`, on threads that share the cores. A result is
// saved as soon as it is known, and shown once all before it have been.
void run_side_by_side(const std::vector<Case>& cases, size_t end, const RunOptions& options,
                      ResultSink& sink, std::vector<CaseResult>& results) {
  const size_t first = results.size();
  const int threads = std::max(1, usable_cores() / options.jobs);
  std::mutex mutex;
  std::map<size_t, CaseResult> finished;
  ThreadPool pool(std::min(options.jobs, static_cast<int>(end - first)));
  pool.for_each(end - first, [&](size_t index, size_t /*thread*/) {
    ResultSink silent;
    CaseResult result = result_of(cases, first + index, threads, options, silent, sink);
    const std::lock_guard lock(mutex);
    finished.emplace(first + index, std::move(result));
    while (finished.contains(results.size())) {
      results.push_back(std::move(finished.extract(results.size()).mapped()));
      sink.start_case(*results.back().test);
      sink.finish_case(results.back());
    }
  });
}

}  // namespace

void require_runnable(const std::vector<Case>& cases, const RunOptions& options) {
  for (const Case& test : cases) {
    if (options.mpi_world || test.config.ranks() <= comm::kMaxThreadRanks) continue;
    throw InputError(fmt::format(
        "{} needs {} ranks, and threads can stand for {}; use mpirun, or optbench plan",
        printable(test.id), with_commas(test.config.ranks()), with_commas(comm::kMaxThreadRanks)));
  }
  for (size_t index = 0; !options.trace.empty() && index < cases.size(); ++index) {
    const fs::path folder = trace_folder(options, index, cases.size());
    std::error_code ignored;
    if (fs::exists(options.trace, ignored) && !fs::is_directory(options.trace, ignored))
      throw InputError(fmt::format("--trace: {} is not a folder", quote(options.trace.string())));
    if (!subject::trace_files(folder).empty())
      throw InputError(fmt::format("--trace: {} already holds a trace, which is never overwritten",
                                   quote(folder.string())));
    if (options.trace_steps.count_up_to(cases[index].steps) == 0)
      throw InputError(fmt::format("--trace-steps: {} has only {}", printable(cases[index].id),
                                   counted(cases[index].steps, "step")));
  }
}

std::vector<CaseResult> run_cases(const std::vector<Case>& cases, const RunOptions& options,
                                  ResultSink& sink) {
  if (!options.mpi_world || options.mpi_world->rank() == 0) require_runnable(cases, options);
  std::vector<CaseResult> results;
  const bool shares_cores = options.jobs > 1 && !options.mpi_world;
  while (results.size() < cases.size()) {
    size_t end = results.size();
    while (shares_cores && end < cases.size() && can_run_beside_others(cases[end])) ++end;
    if (end > results.size()) {
      run_side_by_side(cases, end, options, sink, results);
      continue;
    }
    sink.start_case(cases[end]);
    sink.finish_case(results.emplace_back(result_of(cases, end, 0, options, sink, sink)));
    if (results.back().lost_rank) break;
  }
  add_unfinished(cases, "it did not run: a rank was lost before it", results);
  return results;
}

bool ends_the_run(const std::exception& error, const RunOptions& options) {
  return options.mpi_world || dynamic_cast<const comm::LostRank*>(&error) != nullptr;
}

std::string abort_for(const std::exception& error, const RunOptions& options) {
  return options.mpi_world ? options.mpi_world->abort(cause_of(error)) : cause_of(error);
}

CaseResult unfinished_result(const Case& test, const std::string& reason) {
  CaseResult result = blank_result(test);
  result.reason = reason;
  result.started = false;
  return result;
}

std::optional<CaseResult> resumed_result(const Case& test, const RunOptions& options) {
  const auto found = options.resumed->find(test.id);
  if (found == options.resumed->end()) return std::nullopt;
  CaseResult result = found->second;
  result.test = &test;
  return result;
}

void add_unfinished(const std::vector<Case>& cases, const std::string& reason,
                    std::vector<CaseResult>& results) {
  while (results.size() < cases.size())
    results.push_back(unfinished_result(cases[results.size()], reason));
}

}  // namespace optbench::run
