#include <fmt/chrono.h>
#include <fmt/format.h>
#include <fmt/ranges.h>

#include <atomic>
#include <iostream>

#include "lib/comm/timeout_budget.h"
#include "lib/core/errors.h"
#include "lib/core/text.h"
#include "lib/report/terminal/text_layout.h"
#include "lib/step/trace/trace_search.h"
#include "lib/step/trace/trace_writer.h"
#include "lib/suite/axes/comma_lists.h"
#include "tools/optbench/output.h"
#include "tools/optbench/watch/early_failures.h"
#include "tools/optbench/watch/job_process.h"
#include "tools/optbench/watch/watch_group.h"

namespace optbench::cli {
namespace {

namespace fs = std::filesystem;
using run::ExitStatus;

constexpr std::string_view kNothingRecorded = "no optimizer was seen to step";
constexpr std::string_view kWhyNothingIsRecorded =
    "Look whether the job steps a torch.optim.Optimizer at all, "
    "overwrites PYTHONPATH, runs python with -I, -E or -S, or runs in a container or on a host "
    "that does not get PYTHONPATH and OPTBENCH_WATCH or cannot see the folders that they name";
constexpr const char* kAfterFailedCommand =
    "the job's own output, above, tells why it ended so. Mend that, and watch it again.";
// A launcher such as mpirun ends a job's other ranks only once the failed one has exited. They may
// be waiting for it, so a watch whose command failed must not wait for them for ever.
constexpr comm::Seconds kPatienceAfterFailure{60};
// Signals that come so soon after the job's end were meant for the job.
constexpr comm::Seconds kEchoOfSignals{2};
constexpr size_t kMostFailuresNamed = 4;

void tell(const std::string& text) { std::cerr << report::paragraph("optbench: ", text); }

fs::path make_trace_folder(const std::optional<std::string>& asked) {
  const std::time_t now = std::time(nullptr);
  std::tm local{};
  localtime_r(&now, &local);
  const fs::path stem = asked.value_or(fmt::format("optbench-traces/{:%Y%m%d-%H%M%S}", local));
  fs::path folder = stem;
  std::error_code error;
  for (int number = 2; !fs::create_directories(folder, error) && !error && !asked; ++number)
    folder = fmt::format("{}-{}", stem.string(), number);
  if (error)
    throw InputError(fmt::format("cannot record into {}: {}; choose another place with --trace",
                                 quote(folder.string()), error.message()));
  return folder;
}

// Once the job has ended, SIGINT, SIGTERM and SIGQUIT end the watch itself, with no verdict.
class StopOnRequest {
 public:
  StopOnRequest(const JobSignals& signals, const fs::path& folder)
      : listener_([this, &signals, folder] { listen(signals, folder); }) {}
  StopOnRequest(const StopOnRequest&) = delete;
  StopOnRequest& operator=(const StopOnRequest&) = delete;
  ~StopOnRequest() {
    is_over_ = true;
    listener_.join();
  }

 private:
  void listen(const JobSignals& signals, const fs::path& folder) const {
    const comm::Clock::time_point start = comm::Clock::now();
    while (!is_over_) {
      const std::optional<int> number =
          signals.await_request_to_stop(std::chrono::milliseconds(50));
      if (!number || comm::Clock::now() - start < kEchoOfSignals) continue;
      tell(fmt::format("NO VERDICT: {} came before the trace was judged; run: optbench check {}",
                       name_of_signal(*number), suite::shell_word(folder.string())));
      TemporaryPath::remove_all_in_use();
      std::_Exit(static_cast<int>(ExitStatus::no_verdict));
    }
  }

  std::atomic<bool> is_over_ = false;
  std::thread listener_;
};

std::array<std::optional<std::string>*, 4> report_files(OutputArguments& output) {
  return {&output.json, &output.junit, &output.html, &output.csv};
}

std::string place_of_report(const std::string& name) {
  return name == "-" ? name : fs::absolute(name).lexically_normal().string();
}

ExitStatus judge_for_group(const fs::path& folder, const SavedRunChecker& checker,
                           OutputArguments output, WatchGroup& group) {
  const std::vector<subject::Trace> traces =
      subject::traces_of_watch(folder, group.id(), checker.variants());
  std::vector<std::string> gaps;
  for (const std::string& failure : group.failures()) {
    if (gaps.size() < kMostFailuresNamed) verify::add_once(failure, gaps);
  }
  const char* remedy = gaps.empty() ? "" : kAfterFailedCommand;
  // A command that failed is reason enough for an empty trace.
  if (traces.empty())
    gaps.push_back(gaps.empty() ? fmt::format("{}. {}", kNothingRecorded, kWhyNothingIsRecorded)
                                : std::string(kNothingRecorded));
  const SavedRunChecker::Verdict verdict =
      checker.deliver(traces, {fmt::format("{}", fmt::join(gaps, "; ")), remedy});
  report::Document shared{{"host", group.host()},
                          {"status", static_cast<int>(verdict.status)},
                          {"files", report::Document::array()},
                          {"report", verdict.report}};
  for (const std::optional<std::string>* name : report_files(output)) {
    if (*name) shared["files"].push_back(place_of_report(**name));
  }
  group.publish(to_json_text(shared));
  return verdict.status;
}

// Writes only those of this watch's report files that the judge did not write.
ExitStatus adopt_verdict(const std::string& text, OutputArguments output) {
  report::Document shared = report::Document::parse(text);
  const report::Document& written = shared.at("files");
  for (std::optional<std::string>* name : report_files(output)) {
    if (*name && std::count(written.begin(), written.end(), place_of_report(**name)) > 0)
      name->reset();
  }
  output.baseline.reset();
  const int status = shared.at("status");
  shared.at("report")["exit_status"] = status;
  Outputs outputs(output, {});
  const char* word = status == static_cast<int>(ExitStatus::failed) ? "FAIL" : "NO VERDICT";
  outputs.text() << report::paragraph(
      fmt::format("{}: ", status == 0 ? "PASS" : word),
      fmt::format("the watch on {} judged the trace, and printed what it found",
                  report::text_in(shared, "host")));
  return outputs.deliver(std::move(shared.at("report")));
}

// Returns once the group has a verdict or this watch is to judge; or false, if it gives up.
bool await_group(WatchGroup& group, bool has_failed) {
  constexpr comm::Seconds kTimeToSayWhy{5};
  constexpr comm::Seconds kLongestPause{2};
  const comm::Clock::time_point start = comm::Clock::now();
  for (bool has_said_why = false; !group.published() && !group.is_turn_to_judge();) {
    const comm::Seconds waited = comm::Clock::now() - start;
    if (has_failed && waited > kPatienceAfterFailure && !group.running_hosts().empty())
      return false;
    if (waited > kTimeToSayWhy && !std::exchange(has_said_why, true))
      tell("the command has ended; waiting for the other watches of this folder");
    std::this_thread::sleep_for(std::clamp(waited / 10, comm::Seconds(0.02), kLongestPause));
  }
  return true;
}

}  // namespace

ExitStatus watch(const WatchArguments& arguments) {
  // Everything that can be refused is refused before the job has cost anything.
  const OutputArguments& output = arguments.check.output;
  const SavedRunChecker checker(arguments.check);
  if (arguments.steps) {
    suite::require_plain_step_list("--steps", *arguments.steps);
    const subject::IterationSet valid(*arguments.steps, "--steps");
  }
  std::optional<uint64_t> matrix_elements;
  if (const std::optional<std::string>& text = arguments.matrix_elements) {
    matrix_elements = parse_count(*text);
    if (!matrix_elements)
      throw InputError(fmt::format("--matrix-elements: {} is not a count", quote(*text)));
  }
  const bool report_takes_output = &Outputs(output, {}).text() == &std::cerr;
  startup_folder();

  JobSignals signals;
  const fs::path folder = make_trace_folder(arguments.trace);
  WatchGroup group(folder);
  if (!arguments.trace) tell("the trace goes to " + folder.string());
  pid_t job = -1;
  try {
    job = start_job(
        arguments.command,
        {folder, arguments.steps, checker.variants().declared(), group.id(), matrix_elements},
        report_takes_output, signals);
  } catch (const InputError&) {
    group.note_end_of_command("could not be started");
    std::error_code ignored;
    if (!arguments.trace) fs::remove_all(folder, ignored);
    throw;
  }
  std::optional<EarlyFailures> early;
  if (group.is_founder()) early.emplace(folder, group.id(), checker);
  const std::string failure = failure_in_words(signals.relay_until_end(job));
  group.note_end_of_command(failure);

  const StopOnRequest stop(signals, folder);
  const bool has_waited = await_group(group, !failure.empty());
  early.reset();
  if (!has_waited) {
    tell(fmt::format("NO VERDICT: the command {}, and a watch that is still running will judge {}",
                     failure, folder.string()));
    return ExitStatus::no_verdict;
  }
  const std::optional<std::string> verdict = group.published();
  return verdict ? adopt_verdict(*verdict, output)
                 : judge_for_group(folder, checker, output, group);
}

}  // namespace optbench::cli
