#include "tools/optbench/session.h"

#include <fmt/format.h>

#include <algorithm>
#include <cstdlib>
#include <iostream>

#include "lib/comm/host_values.h"
#include "lib/core/errors.h"
#include "lib/core/text.h"
#include "lib/report/destination.h"
#include "lib/report/running_report.h"
#include "lib/report/terminal.h"
#include "lib/report/text_layout.h"
#include "lib/suite/job.h"
#include "tools/optbench/output.h"

namespace optbench::cli {
namespace {

void mention_unused_gpu(const std::vector<suite::Case>& cases) {
  const auto is_auto = [](const suite::Case& test) { return test.config.backend == "auto"; };
  const std::string note =
      std::any_of(cases.begin(), cases.end(), is_auto) ? suite::unused_gpu_note() : "";
  if (!note.empty()) std::cerr << report::paragraph("Note: ", note);
}

void mention_unused_ranks(const std::vector<suite::Case>& cases, const suite::RunOptions& options) {
  const std::optional<comm::Launch> launch = comm::detect_launch();
  if (!options.job && launch && launch->ranks > 1)
    std::cerr << report::paragraph("Note: ",
                                   "with --comm threads, each of the launcher's processes runs "
                                   "every case and writes a report");
  const auto spans_ranks = [&](const suite::Case& test) {
    return test.config.ranks() > 1 && test.config.ranks() <= options.job->size();
  };
  if (options.job && std::none_of(cases.begin(), cases.end(), spans_ranks))
    std::cerr << report::paragraph(
        "Note: ", "no case that fits this job has two ranks, so its communicator is not tested");
}

suite::RunOptions options_for(const RunArguments& arguments) {
  suite::RunOptions options;
  options.trace = arguments.trace;
  if (arguments.trace_steps) options.trace_steps = subject::IterationSet(*arguments.trace_steps);
  options.checkpoint_folder = arguments.checkpoint_dir;
  std::error_code ignored;
  if (!arguments.checkpoint_dir.empty() &&
      !std::filesystem::is_directory(arguments.checkpoint_dir, ignored))
    throw InputError(
        fmt::format("--checkpoint-dir: {} is not a folder", quote(arguments.checkpoint_dir)));
  const double seconds =
      arguments.timeout ? parse_real(*arguments.timeout).value_or(0) : options.timeout.count();
  if (!(seconds > 0 && seconds <= 1e8))
    throw InputError(fmt::format("--timeout: {} is not a number of seconds, above 0 and up to 1e8",
                                 quote(*arguments.timeout)));
  options.timeout = comm::Seconds(seconds);
  options.python =
      std::make_shared<subject::Interpreter>(arguments.subject_python, options.timeout);
  return options;
}

struct Prepared {
  suite::Selection selection;
  std::optional<report::Destination> destination;  // on the rank that reports
  std::optional<report::Destination> exported = std::nullopt;
};

bool is_one_place(const std::string& first, const std::string& second) {
  std::error_code ignored;
  const auto place = [&](const std::string& name) {
    return std::filesystem::weakly_canonical(std::filesystem::absolute(name, ignored), ignored);
  };
  return place(first) == place(second);
}

Prepared prepare(const RunArguments& arguments, const Session& session,
                 const suite::RunOptions& options) {
  Prepared prepared{suite::select_cases(arguments.request), std::nullopt};
  if (options.job && options.job->rank() != 0) return prepared;
  prepared.destination.emplace(arguments.json, prepared.selection.inputs);
  if (session.export_text) {
    if (session.export_name == "-" || is_one_place(session.export_name, arguments.json))
      throw InputError(
          fmt::format("the export needs a file of its own, not {}", quote(session.export_name)));
    prepared.exported.emplace(session.export_name, prepared.selection.inputs);
  }
  suite::require_runnable(prepared.selection.cases, options);
  return prepared;
}

suite::ExitStatus run_and_report(const RunArguments& arguments, const Session& session,
                                 const suite::RunOptions& options, const Prepared& prepared,
                                 const comm::MpiJob* job) {
  const suite::Selection& selection = prepared.selection;
  const report::Destination& destination = prepared.destination.value();
  report::Environment environment = report::current_environment();
  mention_unused_gpu(selection.cases);
  mention_unused_ranks(selection.cases, options);

  report::Terminal terminal(selection, text_stream(destination), std::cerr,
                            style_for(destination, job != nullptr));
  std::optional<report::RunningReport> running;
  suite::ResultSink* sink = &terminal;
  if (job != nullptr) {
    environment.mpi = job->library();
    environment.processes = options.job->size();
    sink = &running.emplace(environment, selection, destination, terminal);
  }
  const std::vector<suite::CaseResult> results = session.run_cases(selection.cases, options, *sink);
  suite::ExitStatus status =
      conclude(environment, selection, results, destination, arguments.json, arguments.strict);
  if (prepared.exported)
    status = write_or_complain(*prepared.exported, session.export_text(results), status);
  // A lost thread may still run, so nothing that it uses may be destroyed.
  const auto lost_rank = [](const suite::CaseResult& result) { return result.lost_rank; };
  if (job == nullptr && std::any_of(results.begin(), results.end(), lost_rank))
    std::_Exit(static_cast<int>(status));
  return status;
}

// Rank 0 speaks for all, and its status is the job's.
suite::ExitStatus run_as_rank(const RunArguments& arguments, const Session& session,
                              const suite::RunOptions& options, const comm::MpiJob& job) {
  comm::Communicator& world = *options.job;
  const auto complain = [&](const std::string& cause, suite::ExitStatus status) {
    if (world.rank() != 0) return suite::ExitStatus::passed;
    std::cerr << "optbench: " << printable(cause) << '\n';
    return status;
  };
  Prepared prepared;
  try {
    try {
      comm::all_or_none(world, "the reading of the input",
                        [&] { prepared = prepare(arguments, session, options); });
      suite::require_same_cases(world, prepared.selection);
    } catch (const InputError& error) {
      return complain(error.what(), suite::ExitStatus::bad_input);
    }
    if (world.rank() == 0) return run_and_report(arguments, session, options, prepared, &job);
    suite::ResultSink silent;
    session.run_cases(prepared.selection.cases, options, silent);
    return suite::ExitStatus::passed;
  } catch (const std::exception& error) {
    return complain(world.abort(error.what()), suite::ExitStatus::no_verdict);
  }
}

}  // namespace

suite::ExitStatus hold_session(const RunArguments& arguments, const Session& session) {
  suite::RunOptions options = options_for(arguments);
  const std::unique_ptr<comm::MpiJob> job = suite::start_job(arguments.comm, options);
  if (!job)
    return run_and_report(arguments, session, options, prepare(arguments, session, options),
                          nullptr);
  const suite::ExitStatus status = run_as_rank(arguments, session, options, *job);
  job->finish(static_cast<int>(status));
  return status;
}

}  // namespace optbench::cli
