#include "tools/optbench/watch/early_failures.h"

#include <fmt/format.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <ctime>
#include <iostream>
#include <set>
#include <thread>

#include "lib/comm/timeout_budget.h"
#include "lib/report/terminal/next_text.h"
#include "lib/report/terminal/text_layout.h"
#include "lib/run/trace_case.h"
#include "lib/step/trace/trace_search.h"

namespace optbench::cli {
namespace {

constexpr comm::Seconds kShortestPause{1};
// Each look is followed by a pause of this many times its processor time, so that looking takes at
// most a twentieth of one core.
constexpr double kPausePerLook = 19;

// A fault that goes on gives the same reason with other steps and counts.
std::string without_numbers(std::string text) {
  std::erase_if(text, [](char letter) {
    return std::string_view("0123456789.,+-es").find(letter) != std::string_view::npos;
  });
  return text;
}

class FailureFeed {
 public:
  FailureFeed(const std::filesystem::path& folder, int64_t watch, const SavedRunChecker& checker)
      : traces_(folder, watch, checker.variants()), checker_(checker) {}

  void look() {
    for (const subject::Trace& trace : traces_.news()) {
      const suite::Case test = run::case_of(trace);
      const run::CaseResult result = checker_.result_of(test, trace, pool_);
      for (const verify::CheckResult& check : result.findings.checks) {
        if (check.status == verify::Status::fail) show(trace, check);
      }
    }
  }

 private:
  void show(const subject::Trace& trace, const verify::CheckResult& check) {
    const int64_t run = trace.history().launches().front()->first_step;
    const auto print_if_new = [&](const std::string& fault, const std::string& place) {
      const std::string reason = without_numbers(fault.substr(0, fault.find(": ")));
      if (!shown_.emplace(trace.name, run, check.name, reason).second) return;
      std::cerr << report::paragraph("optbench: ",
                                     fmt::format("FAIL{} in {}: {} check: {}", place, trace.name,
                                                 check.name, verify::without_declaration(fault)))
                << report::next_text(verify::next_step(check.name, fault, verify::Examined::trace));
    };
    print_if_new(check.cause.empty() ? check.reason : check.reason + ": " + check.cause,
                 check.failure ? fmt::format(" at step {}", check.failure->step) : "");
    for (const std::string& fault : check.other_faults) print_if_new(fault, "");
  }

  subject::GrowingTraces traces_;
  const SavedRunChecker& checker_;
  ThreadPool pool_{1};
  // The folder, the run's first step, the check and the reason of each failure that was printed.
  std::set<std::tuple<std::string, int64_t, std::string, std::string>> shown_;
};

[[noreturn]] void keep_looking(FailureFeed& feed) {
  for (comm::Seconds pause = kShortestPause;;) {
    std::this_thread::sleep_for(pause);
    const std::clock_t used = std::clock();
    const comm::Clock::time_point start = comm::Clock::now();
    try {
      feed.look();
    } catch (const std::exception&) {
      // The job may be in the middle of writing. Whatever stays wrong, the verdict will report.
    }
    const comm::Seconds busy{static_cast<double>(std::clock() - used) / CLOCKS_PER_SEC};
    // On a slow file system, most of a look is spent waiting.
    pause =
        std::max({kShortestPause, kPausePerLook * busy, comm::Seconds(comm::Clock::now() - start)});
  }
}

}  // namespace

EarlyFailures::EarlyFailures(const std::filesystem::path& folder, int64_t watch,
                             const SavedRunChecker& checker) {
  const pid_t parent = getpid();
  process_ = fork();
  if (process_ != 0) return;
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  if (getppid() != parent) _exit(0);
  FailureFeed feed(folder, watch, checker);
  keep_looking(feed);
}

EarlyFailures::~EarlyFailures() {
  if (process_ < 0) return;
  kill(process_, SIGKILL);
  waitpid(process_, nullptr, 0);
}

}  // namespace optbench::cli
