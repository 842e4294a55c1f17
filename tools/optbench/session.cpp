#include "tools/optbench/session.h"

#include <fmt/format.h>

#include <algorithm>
#include <cstdlib>
#include <iostream>
#include <set>

#include "lib/comm/host_values.h"
#include "lib/core/errors.h"
#include "lib/core/text.h"
#include "lib/report/json_report.h"
#include "lib/report/report_keeper.h"
#include "lib/report/run_key.h"
#include "lib/report/terminal/recipe_report.h"
#include "lib/report/terminal/terminal.h"
#include "lib/report/terminal/text_layout.h"
#include "lib/run/launch.h"
#include "lib/suite/axes/comma_lists.h"
#include "tools/optbench/interruption.h"

namespace optbench::cli {
namespace {

void mention_unused_gpu(const std::vector<suite::Case>& cases) {
  const auto is_auto = [](const suite::Case& test) { return test.config.backend == "auto"; };
  const std::string note =
      std::any_of(cases.begin(), cases.end(), is_auto) ? run::unused_gpu_note() : "";
  if (!note.empty()) std::cerr << report::paragraph("Note: ", note);
}

void mention_unused_ranks(const std::vector<suite::Case>& cases, const run::RunOptions& options) {
  const std::optional<comm::Launch> launch = comm::detect_launch();
  if (!options.mpi_world && launch && launch->ranks > 1)
    std::cerr << report::paragraph("Note: ",
                                   "with --comm threads, each of the launcher's processes runs "
                                   "every case and writes a report");
  const auto spans_ranks = [&](const suite::Case& test) {
    return test.config.ranks() > 1 && test.config.ranks() <= options.mpi_world->size();
  };
  if (options.mpi_world && std::none_of(cases.begin(), cases.end(), spans_ranks))
    std::cerr << report::paragraph(
        "Note: ", "no case that fits this job has two ranks, so its communicator is not tested");
}

run::RunOptions options_for(const RunArguments& arguments) {
  run::RunOptions options;
  options.trace = arguments.trace;
  if (arguments.trace_steps) {
    suite::require_plain_step_list("--trace-steps", *arguments.trace_steps);
    options.trace_steps = subject::IterationSet(*arguments.trace_steps);
  }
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
  const uint64_t jobs = parse_unsigned(arguments.jobs).value_or(0);
  if (jobs < 1 || jobs > 1024)
    throw InputError(
        fmt::format("--jobs: {} is not a count from 1 to 1,024", quote(arguments.jobs)));
  options.jobs = static_cast<int>(jobs);
  options.python =
      std::make_shared<subject::Interpreter>(arguments.subject_python, options.timeout);
  return options;
}

struct Prepared {
  suite::Selection selection;
  // These three are on the rank that reports.
  std::optional<Outputs> outputs;
  report::Document head;
  report::SavedEntries resumed;
};

void prepare(const RunArguments& arguments, const Session& session, const run::RunOptions& options,
             const comm::MpiJob* job, Prepared& prepared) {
  const suite::Selection& selection = prepared.selection =
      suite::select_cases(with_imported_recipe(arguments.request, arguments.from));
  if (options.mpi_world && options.mpi_world->rank() != 0) return;
  Outputs& outputs = prepared.outputs.emplace(arguments.output, selection.inputs);
  if (session.add_outputs) session.add_outputs(outputs);
  run::require_runnable(selection.cases, options);
  report::Environment environment = report::current_environment();
  if (job != nullptr) {
    environment.mpi = job->library();
    environment.processes = options.mpi_world->size();
  }
  prepared.head = report::report_head(environment, selection);
  const bool runs_python =
      std::any_of(selection.cases.begin(), selection.cases.end(),
                  [](const auto& test) { return subject::is_python_subject(test.config.subject); });
  prepared.head["run_key"] =
      report::run_key(environment, selection,
                      fmt::format("{} {} {}", session.options, arguments.comm,
                                  runs_python ? options.python->search_paths() : ""));
  if (selection.shard)
    prepared.head["shard"]["sweep"] = report::sweep_key(selection, arguments.request.is_timed);
  std::set<std::string> ids;
  for (const suite::Case& test : selection.cases) {
    if (!ids.insert(report::as_in_json(test.id)).second)
      throw InputError(
          fmt::format("{} differs from another case only in bytes that are not UTF-8, which a "
                      "report cannot hold",
                      quote(test.id)));
  }
  if (!arguments.resume) return;
  std::string note;
  prepared.resumed = report::entries_to_resume(outputs.destination(), prepared.head, note);
  std::cerr << report::paragraph("Note: ", note);
}

// Collective: every rank must pass over the same cases.
run::RunOptions with_resumed(run::RunOptions options, const Prepared& prepared) {
  const std::vector<suite::Case>& cases = prepared.selection.cases;
  std::vector<char> is_done(cases.size());
  const auto results = std::make_shared<std::map<std::string, run::CaseResult>>();
  for (size_t index = 0; !prepared.resumed.empty() && index < cases.size(); ++index) {
    const auto found = prepared.resumed.find(report::as_in_json(cases[index].id));
    if (found == prepared.resumed.end()) continue;
    is_done[index] = 1;
    (*results)[cases[index].id] = report::result_in(found->second, cases[index]);
  }
  if (options.mpi_world)
    is_done = comm::gather_lists(*options.mpi_world, "the cases to resume", is_done).front();
  for (size_t index = 0; index < cases.size(); ++index) {
    if (is_done[index] != 0) results->try_emplace(cases[index].id);
  }
  options.resumed = results;
  return options;
}

int deliver_partial(const std::string& signal, report::ReportKeeper& keeper, Outputs& outputs,
                    bool strict) {
  try {
    report::Document document =
        keeper.report(fmt::format("the run was interrupted by {}", signal), strict);
    const run::ExitStatus status = outputs.deliver(std::move(document));
    if (outputs.has_saved_report()) keeper.discard_journal();
    std::cerr << report::paragraph(
        "Interrupted: ",
        "the report has the finished cases, and the same command with --resume goes on from them");
    return static_cast<int>(status);
  } catch (const std::exception& error) {
    std::cerr << report::paragraph("optbench: ", error.what());
    return static_cast<int>(run::ExitStatus::no_verdict);
  }
}

run::ExitStatus run_and_report(const RunArguments& arguments, const Session& session,
                               const run::RunOptions& options, Prepared& prepared) {
  const suite::Selection& selection = prepared.selection;
  Outputs& outputs = prepared.outputs.value();
  const bool strict = arguments.output.strict;
  const bool is_launched = options.mpi_world != nullptr;
  outputs.text() << report::recipe_text(selection) << std::flush;
  mention_unused_gpu(selection.cases);
  mention_unused_ranks(selection.cases, options);

  report::Terminal terminal(selection, outputs.text(), std::cerr,
                            style_for(outputs.text(), is_launched));
  report::ReportKeeper keeper(prepared.head, selection, outputs.destination(), prepared.resumed,
                              terminal, std::cerr);
  std::vector<run::CaseResult> results;
  {
    const Interruption interruption([&](const std::string& signal) {
      return deliver_partial(signal, keeper, outputs, strict);
    });
    results = session.run_cases(selection.cases, options, keeper);
  }
  report::Document document = keeper.report("it did not run: a rank was lost before it", strict);
  report::add_rankings(results, document);
  outputs.text() << report::closing_text(selection, results,
                                         exit_status(run::Summary(results), strict))
                 << std::flush;
  const run::ExitStatus status = outputs.deliver(std::move(document), is_launched);
  if (outputs.has_saved_report()) keeper.discard_journal();
  // A lost thread may still run, so nothing that it uses may be destroyed.
  const auto lost_rank = [](const run::CaseResult& result) { return result.lost_rank; };
  if (!is_launched && std::any_of(results.begin(), results.end(), lost_rank))
    std::_Exit(static_cast<int>(status));
  return status;
}

// Rank 0 speaks for all, and its status is the job's.
run::ExitStatus run_as_rank(const RunArguments& arguments, const Session& session,
                            const run::RunOptions& options, const comm::MpiJob& job) {
  comm::Communicator& world = *options.mpi_world;
  const auto complain = [&](const std::string& cause, run::ExitStatus status) {
    if (world.rank() != 0) return run::ExitStatus::passed;
    std::cerr << "optbench: " << printable(cause) << '\n';
    return status;
  };
  Prepared prepared;
  try {
    try {
      comm::all_or_none(world, "the reading of the input",
                        [&] { prepare(arguments, session, options, &job, prepared); });
      run::require_same_cases(world, prepared.selection);
    } catch (const InputError& error) {
      return complain(error.what(), run::ExitStatus::bad_input);
    }
    const run::RunOptions resuming = with_resumed(options, prepared);
    if (world.rank() == 0) return run_and_report(arguments, session, resuming, prepared);
    run::ResultSink silent;
    session.run_cases(prepared.selection.cases, resuming, silent);
    return run::ExitStatus::passed;
  } catch (const std::exception& error) {
    return complain(world.abort(error.what()), run::ExitStatus::no_verdict);
  }
}

}  // namespace

run::ExitStatus hold_session(const RunArguments& arguments, const Session& session) {
  run::RunOptions options = options_for(arguments);
  const std::unique_ptr<comm::MpiJob> job = run::start_ranks(arguments.comm, options);
  if (!job) {
    Prepared prepared;
    prepare(arguments, session, options, nullptr, prepared);
    return run_and_report(arguments, session, with_resumed(options, prepared), prepared);
  }
  const run::ExitStatus status = run_as_rank(arguments, session, options, *job);
  job->finish(static_cast<int>(status));
  return status;
}

}  // namespace optbench::cli
