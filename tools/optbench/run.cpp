// The commands run and bench: selects the cases, runs them and writes the outputs, alone or as one
// rank of an MPI job.
#include <fmt/format.h>

#include <algorithm>
#include <cstdlib>
#include <iostream>
#include <set>

#include "lib/bench/rounds.h"
#include "lib/comm/host_values.h"
#include "lib/core/errors.h"
#include "lib/core/text.h"
#include "lib/report/json_report.h"
#include "lib/report/report_keeper.h"
#include "lib/report/run_key.h"
#include "lib/report/terminal/recipe_report.h"
#include "lib/report/terminal/text_layout.h"
#include "lib/run/launch.h"
#include "lib/run/timing/bench_runner.h"
#include "lib/suite/axes/comma_lists.h"
#include "tools/optbench/interruption.h"
#include "tools/optbench/output.h"

namespace optbench::cli {
namespace {

void mention_unused_gpu(const std::vector<suite::Case>& cases) {
  const auto is_auto = [](const suite::Case& test) { return test.config.backend == "auto"; };
  const std::string note = std::ranges::any_of(cases, is_auto) ? run::unused_gpu_note() : "";
  if (!note.empty()) std::cerr << report::paragraph("Note: ", note);
}

void mention_unused_ranks(const std::vector<suite::Case>& cases, const run::RunOptions& options) {
  const std::optional<comm::Launch> launch = comm::detect_launch();
  if (!options.mpi_world && launch && launch->ranks > 1)
    std::cerr << report::paragraph("Note: ",
                                   "with --comm threads, each of the launcher's processes runs "
                                   "every case and writes a report");
  const auto spans_ranks = [&](const suite::Case& test) {
    return test.config.ranks() > 1 &&
           (!options.mpi_world || test.config.ranks() <= options.mpi_world->size());
  };
  if (std::ranges::any_of(cases, spans_ranks)) return;
  if (options.mpi_world) {
    std::cerr << report::paragraph(
        "Note: ", "no case that fits this job has two ranks, so its communicator is not tested");
  } else if (options.nccl == run::NcclUse::always) {
    std::cerr << report::paragraph("Note: ",
                                   "no case has two ranks, so NCCL's collectives are not tested");
  }
}

// 0 for auto.
int rounds_of(const std::string& text) {
  constexpr uint64_t kFewest = 3;  // for quartiles to mean anything
  constexpr uint64_t kMost = 100'000;
  if (lowercase(text) == "auto") return 0;
  const uint64_t rounds = parse_unsigned(text).value_or(0);
  if (rounds < kFewest || rounds > kMost)
    throw InputError(fmt::format("--rounds: {} is not auto, or a count from {} to {}", quote(text),
                                 kFewest, with_commas(kMost)));
  return static_cast<int>(rounds);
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

std::string benchmark_json(const report::SavedReport& saved, bool medians) {
  std::vector<bench::NamedTiming> timed;
  for (const run::CaseResult& result : saved.results()) {
    if (result.timing) timed.push_back({printable(result.test->id), &*result.timing});
  }
  return bench::google_benchmark_json(timed, medians);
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

class Session {
 public:
  Session(const RunArguments& arguments, run::RunOptions options, int rounds)
      : arguments_(arguments), options_(std::move(options)), rounds_(rounds) {}

  run::ExitStatus run_alone() {
    prepare(nullptr);
    pass_over_resumed();
    return run_and_report();
  }

  // Rank 0 speaks for all, and its status is the job's.
  run::ExitStatus run_as_rank(const comm::MpiJob& job) {
    comm::Communicator& world = *options_.mpi_world;
    const auto complain = [&](const std::string& cause, run::ExitStatus status) {
      if (world.rank() != 0) return run::ExitStatus::passed;
      std::cerr << "optbench: " << printable(cause) << '\n';
      return status;
    };
    try {
      try {
        comm::all_or_none(world, "the reading of the input", [&] { prepare(&job); });
        run::require_same_cases(world, selection_);
      } catch (const InputError& error) {
        return complain(error.what(), run::ExitStatus::bad_input);
      }
      pass_over_resumed();
      if (world.rank() == 0) return run_and_report();
      run::ResultSink silent;
      run_cases(silent);
      return run::ExitStatus::passed;
    } catch (const std::exception& error) {
      return complain(world.abort(error.what()), run::ExitStatus::no_verdict);
    }
  }

 private:
  void prepare(const comm::MpiJob* job) {
    suite::Request request = arguments_.request;
    request.python = arguments_.subject_python;
    selection_ = suite::select_cases(with_imported_recipe(request, arguments_.from));
    if (options_.mpi_world && options_.mpi_world->rank() != 0) return;
    Outputs& outputs = outputs_.emplace(arguments_.output, selection_.inputs);
    if (arguments_.benchmark_json)
      outputs.add("--benchmark-json", *arguments_.benchmark_json, [this](const auto& saved) {
        return benchmark_json(saved, arguments_.benchmark_medians);
      });
    run::require_runnable(selection_.cases, options_);
    head_ = report::report_head(selection_);
    if (job != nullptr) {
      head_["environment"]["mpi"] = report::text_or_null(job->library());
      head_["environment"]["processes"] = options_.mpi_world->size();
    }
    const bool is_timed = arguments_.request.is_timed;
    const bool runs_python = std::ranges::any_of(selection_.cases, [](const suite::Case& test) {
      return subject::is_python_subject(test.config.subject);
    });
    head_["run_key"] =
        report::run_key(head_.at("environment"), selection_,
                        fmt::format("{} {} {} {}", is_timed, rounds_, arguments_.comm,
                                    runs_python ? options_.python->search_paths() : ""));
    if (selection_.shard) head_["shard"]["sweep"] = report::sweep_key(selection_, is_timed);
    std::set<std::string> ids;
    for (const suite::Case& test : selection_.cases) {
      if (!ids.insert(report::as_in_json(test.id)).second)
        throw InputError(
            fmt::format("{} differs from another case only in bytes that are not UTF-8, which a "
                        "report cannot hold",
                        quote(test.id)));
    }
    if (!arguments_.resume) return;
    std::string note;
    resumed_ = report::entries_to_resume(outputs.destination(), head_, note);
    std::cerr << report::paragraph("Note: ", note);
  }

  // Collective: every rank must pass over the same cases.
  void pass_over_resumed() {
    const std::vector<suite::Case>& cases = selection_.cases;
    std::vector<char> is_done(cases.size());
    const auto results = std::make_shared<std::map<std::string, run::CaseResult>>();
    for (size_t index = 0; !resumed_.empty() && index < cases.size(); ++index) {
      const auto found = resumed_.find(report::as_in_json(cases[index].id));
      if (found == resumed_.end()) continue;
      is_done[index] = 1;
      (*results)[cases[index].id] = report::result_in(found->second, cases[index]);
    }
    if (options_.mpi_world)
      is_done = comm::gather_lists(*options_.mpi_world, "the cases to resume", is_done).front();
    for (size_t index = 0; index < cases.size(); ++index) {
      if (is_done[index] != 0) results->try_emplace(cases[index].id);
    }
    options_.resumed = results;
  }

  std::vector<run::CaseResult> run_cases(run::ResultSink& sink) const {
    return arguments_.request.is_timed ? run::bench_cases(selection_.cases, options_, rounds_, sink)
                                       : run::run_cases(selection_.cases, options_, sink);
  }

  run::ExitStatus run_and_report() {
    Outputs& outputs = outputs_.value();
    const bool strict = arguments_.output.strict;
    const bool is_launched = options_.mpi_world != nullptr;
    outputs.text() << report::recipe_text(selection_) << std::flush;
    mention_unused_gpu(selection_.cases);
    mention_unused_ranks(selection_.cases, options_);

    report::Terminal terminal(selection_, outputs.text(), std::cerr,
                              style_for(outputs.text(), is_launched));
    report::ReportKeeper keeper(head_, selection_, outputs.destination(), resumed_, terminal,
                                std::cerr);
    std::vector<run::CaseResult> results;
    {
      const Interruption interruption([&](const std::string& signal) {
        return deliver_partial(signal, keeper, outputs, strict);
      });
      results = run_cases(keeper);
    }
    report::Document document = keeper.report("it did not run: a rank was lost before it", strict);
    report::add_rankings(results, document);
    outputs.text() << report::closing_text(selection_, results,
                                           exit_status(run::Summary(results), strict))
                   << std::flush;
    const run::ExitStatus status = outputs.deliver(std::move(document), is_launched);
    if (outputs.has_saved_report()) keeper.discard_journal();
    // A lost thread may still run, so nothing that it uses may be destroyed.
    if (!is_launched && std::ranges::any_of(results, &run::CaseResult::lost_rank))
      std::_Exit(static_cast<int>(status));
    return status;
  }

  const RunArguments& arguments_;
  run::RunOptions options_;
  int rounds_;
  suite::Selection selection_;
  // These three are on the rank that reports.
  std::optional<Outputs> outputs_;
  report::Document head_;
  report::SavedEntries resumed_;
};

}  // namespace

run::ExitStatus run(const RunArguments& arguments) {
  const int rounds = rounds_of(arguments.rounds);
  run::RunOptions options = options_for(arguments);
  const std::unique_ptr<comm::MpiJob> job = run::start_ranks(arguments.comm, options);
  if (!job) return Session(arguments, options, rounds).run_alone();
  const run::ExitStatus status = Session(arguments, options, rounds).run_as_rank(*job);
  job->finish(static_cast<int>(status));
  return status;
}

}  // namespace optbench::cli
