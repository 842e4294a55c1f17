#include "lib/run/timing/bench_runner.h"

#include <fmt/format.h>

#include <algorithm>
#include <map>
#include <numeric>

#include "lib/comm/threads.h"
#include "lib/core/errors.h"
#include "lib/core/host/host.h"
#include "lib/run/memory_budget.h"
#include "lib/run/rank_setup.h"
#include "lib/run/timing/interleaved_timer.h"
#include "lib/subject/python/python_subject.h"

namespace optbench::run {
namespace {

// Only a kernel that is shown to be right is timed. Its formats may still be too coarse.
bool is_shown_right(const CaseResult& result) {
  if (result.fault || result.status == Status::error || result.status == Status::skip) return false;
  for (const verify::CheckResult& check : result.findings.checks) {
    if (check.has_failed() &&
        verify::check_named(check.name).question != verify::Question::precision)
      return false;
  }
  const verify::CheckResult* kernel =
      result.findings.find(verify::kernel_check(result.test->config.promises()));
  const bool has_passed = kernel != nullptr && kernel->status == Status::pass;
  // The first update starts from zero moments, so it cannot show how they are read.
  return has_passed && result.test->steps - result.findings.skipped_steps >= 2;
}

// A peer is another optimizer, which does the same work as the library does in `test`.
bool is_peer_of(const Case& peer, const Case& test) {
  const CaseConfig& own = test.config;
  return !peer.config.tests_library() && own.tests_library() && peer.model == test.model &&
         (peer.config.clip_grad > 0) == (own.clip_grad > 0) &&
         peer.config.scales_loss() == own.scales_loss() && peer.config.threads == own.threads &&
         peer.config.hyperparameters.algorithm == own.hyperparameters.algorithm && !own.has_ranks();
}

class SuiteBench {
 public:
  // `results` are blank, and are those from position `first` on.
  SuiteBench(std::span<CaseResult> results, size_t first, const RunOptions& options, int rounds,
             ResultSink& sink)
      : results_(results),
        first_(first),
        options_(options),
        rounds_(rounds),
        sink_(sink),
        timer_(options) {}

  void run() {
    for (const size_t index : order()) take(index);
    time_and_release([](const CaseResult&) { return true; });
    for (CaseResult& result : results_) relate(result);
  }

 private:
  // Model by model, with peers first: they stay while the others come and go.
  std::vector<size_t> order() const {
    std::vector<size_t> indices(results_.size());
    std::iota(indices.begin(), indices.end(), 0);
    std::map<const workload::Model*, size_t> firsts;
    for (const size_t index : indices) firsts.emplace(results_[index].test->model.get(), index);
    const auto key = [&](size_t index) {
      const Case& test = *results_[index].test;
      return std::pair(firsts.at(test.model.get()), test.config.tests_library());
    };
    std::ranges::stable_sort(indices, {}, key);
    return indices;
  }

  bool has_room_for(const Case& test) const {
    // More would mean too many threads and child processes.
    constexpr int kMostAtOnce = 64;
    FreeMemory free{available_memory(), std::nullopt};
    if (wants_gpu(test.config) && !timer_.empty()) {
      try {
        free.device = options_.make_backend(test.config)->free_device_bytes();
      } catch (const ResourceError&) {
        // The case will say so itself.
      }
    }
    free.ranks_on_host = free.ranks_on_device =
        options_.mpi_world ? ranks_on_host_ : test.config.ranks();
    return timer_.on_all_processes(timer_.empty() ||
                                   (added_ < kMostAtOnce && has_room_to_time(test, free)));
  }

  void make_room_for(const Case& test) {
    if (has_room_for(test)) return;
    time_and_release([&](const CaseResult& held) {
      return &held != &results_.front() &&
             (held.test->config.tests_library() || held.test->model != test.model);
    });
    if (!has_room_for(test))
      time_and_release([&](const CaseResult& held) { return !is_peer_of(*held.test, test); });
    if (!has_room_for(test)) time_and_release([](const CaseResult&) { return true; });
  }

  void take(size_t index) {
    CaseResult& result = results_[index];
    const Case& test = *result.test;
    if (std::optional<CaseResult> earlier = resumed_result(test, options_)) {
      result = std::move(*earlier);
      return;
    }
    make_room_for(test);
    sink_.note(fmt::format("{}: checking case {}", test.suite, first_ + index + 1));
    // A child of its own is measured alone, and can be stopped while others are timed.
    RunOptions options = options_;
    options.python = options_.python->another();
    ResultSink silent;
    result = run_cases({test}, options, silent).front();
    result.test = &test;
    if (result.lost_rank) throw comm::LostRank(result.reason);
    const bool is_judge = !options_.mpi_world || options_.mpi_world->rank() == 0;
    if (timer_.on_all_processes(!is_judge || is_shown_right(result))) {
      timer_.add(result, options.python);
      ++added_;
      return;
    }
    if (result.status == Status::pass) {
      result.status = Status::skip;
      result.reason = "not timed: its check saw fewer than two updates";
    } else if (result.status == Status::xfail) {
      result.findings.warnings.emplace_back(
          "not timed: a wrong kernel gets no figure, even if it is expected");
    }
    sink_.save_case(result);
  }

  void time_and_release(const std::function<bool(const CaseResult&)>& leaves) {
    timer_.run_rounds(rounds_, [&](int round) {
      sink_.note(fmt::format("{}: round {}", results_.front().test->suite, round + 1));
    });
    std::vector<const CaseResult*> released;
    timer_.release([&](const CaseResult& held) {
      if (leaves(held)) released.push_back(&held);
      return leaves(held);
    });
    for (const CaseResult* result : released) sink_.save_case(*result);
    added_ = 0;
  }

  void relate(CaseResult& result) const {
    if (!result.timing || result.is_saved) return;
    const auto relate_to = [&](const CaseResult& other) {
      if (!other.timing || other.is_saved || &other == &result) return;
      if (const std::optional<bench::Spread> ratio =
              result.timing->speed_relative_to(*other.timing))
        result.timing->relative.push_back(
            {first_ + static_cast<size_t>(&other - results_.data()), other.test->id, *ratio});
    };
    const auto relate_to_peers = [&](bool of_same_formats) {
      for (const CaseResult& other : results_) {
        if (!is_peer_of(*other.test, *result.test) || !other.timing) continue;
        const bool is_alike = other.test->config.storages() == result.test->config.storages();
        if (is_alike == of_same_formats &&
            other.resolved.at("backend") == result.resolved.at("backend"))
          relate_to(other);
      }
    };
    relate_to_peers(true);
    if (result.timing->relative.empty()) relate_to_peers(false);
    if (result.timing->relative.empty() &&
        result.test->config.tests_library() == results_.front().test->config.tests_library())
      relate_to(results_.front());
  }

  std::span<CaseResult> results_;
  size_t first_;
  const RunOptions& options_;
  int rounds_;
  ResultSink& sink_;
  InterleavedTimer timer_;
  int ranks_on_host_ = options_.mpi_world ? host_share(*options_.mpi_world).ranks : 1;
  int added_ = 0;
};

}  // namespace

std::vector<CaseResult> bench_cases(const std::vector<Case>& cases, const RunOptions& options,
                                    int rounds, ResultSink& sink) {
  std::vector<CaseResult> results;
  add_unfinished(cases, "it did not run: the run ended before it", results);
  bool goes_on = true;
  for (size_t first = 0, end = 0; goes_on && first < cases.size(); first = end) {
    while (end < cases.size() && cases[end].suite == cases[first].suite) ++end;
    const std::span<CaseResult> suite = std::span(results).subspan(first, end - first);
    try {
      SuiteBench(suite, first, options, rounds, sink).run();
    } catch (const std::exception& error) {
      goes_on = !ends_the_run(error, options);
      const std::string cause = abort_for(error, options);
      for (CaseResult& result : suite) {
        result.lost_rank = !goes_on;
        if (result.timing || (result.started && !is_shown_right(result)) ||
            result.status == Status::fail)
          continue;
        result.status = Status::error;
        result.reason = "not timed: " + cause;
      }
    }
    for (const CaseResult& result : suite) {
      sink.save_case(result);
      sink.start_case(*result.test);
      sink.finish_case(result);
    }
  }
  return results;
}

}  // namespace optbench::run
