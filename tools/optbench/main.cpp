// The only file that includes CLI11, which is slow to compile.
#include <fmt/format.h>
#include <fmt/ranges.h>

#include <CLI/CLI.hpp>
#include <csignal>
#include <iostream>

#include "lib/core/errors.h"
#include "lib/core/text.h"
#include "lib/core/version.h"
#include "lib/verify/allowances.h"
#include "tools/optbench/commands.h"
#include "tools/optbench/standard_output.h"
#include "tools/optbench/watch/job_signals.h"

namespace optbench::cli {
namespace {

using run::ExitStatus;
using Words = std::vector<std::string>;

std::string not_empty(const std::string& text) { return text.empty() ? "it needs a name" : ""; }

// Adds an option that takes one word each time it is given. `type` stands for the word in the help.
CLI::Option* add_value(CLI::App& command, const char* flag, const char* type, auto& value,
                       const std::string& help) {
  return command.add_option(flag, value, help)->type_name(type)->allow_extra_args(false);
}

// CLI11's own handling of an optional would take an empty word for none.
CLI::Option* add_value(CLI::App& command, const char* flag, const char* type,
                       std::optional<std::string>& value, const std::string& help) {
  const auto set = [&value](const std::string& text) { value = text; };
  return command.add_option_function<std::string>(flag, set, help)->type_name(type);
}

void add_required(CLI::App& command, const char* name, const char* type, auto& value,
                  const char* help = "") {
  command.add_option(name, value, help)->type_name(type)->required();
}

// The options that describe a case: a recipe, and the axes.
void add_settings(CLI::App& command, suite::Request& request, importer::RecipeSource& source) {
  CLI::Option* from =
      add_value(command, "--from", "FILE", source.file,
                "takes settings from a job's launch script, configuration, trace or checkpoint");
  add_value(command, "--set", "NAME=VALUE", source.answers,
            "gives a variable or a key of that file")
      ->needs(from);
  add_value(command, "--allow", "KEY", source.allowed,
            "gives a verdict although this setting of the file is not applied")
      ->needs(from);
  add_value(command, "--framework", "NAME", source.framework,
            "whose file it is, if its keys do not show that")
      ->needs(from);
  for (const suite::Axis& axis : suite::axes()) {
    std::string names = suite::flag_of(axis.name);
    for (const std::string& alias : axis.aliases) names += "," + suite::flag_of(alias);
    const auto set = [&request, &axis](const Words& items) { request.flags[axis.name] = items; };
    const bool shows_default = !axis.fallback.empty() && axis.fallback.size() <= 16;
    command.add_option_function<Words>(names, set, axis.help)
        ->type_name(shows_default ? "[" + axis.fallback + "]" : "")
        ->allow_extra_args(false)
        ->group(axis.section == suite::kSubjectRules ? "" : axis.section);
  }
  command.footer(
      "optbench list shows each flag's values, and the flags of the rules that only a --subject "
      "runs,\nsuch as --radam-beta1.");
}

void add_selection(CLI::App& command, suite::Request& request, importer::RecipeSource& source) {
  command.add_option("suites", request.suites, "built-in suites, or suite files")
      ->type_name("SUITE|FILE");
  add_value(command, "--filter", "GLOB", request.filters, "keeps the cases whose id matches");
  add_value(command, "--shard", "I/N", request.shard, "keeps every Nth case, from the Ith on");
  add_settings(command, request, source);
}

std::array<CLI::Option*, 2> add_gate_options(CLI::App& command, GateArguments& arguments) {
  return {add_value(command, "--max-slowdown", "[5%]", arguments.max_slowdown,
                    "the most that a step may have slowed"),
          command.add_flag("--allow-bit-changes", arguments.allow_bit_changes,
                           "accepts a changed digest")};
}

void add_output_options(CLI::App& command, OutputArguments& arguments) {
  add_value(command, "--json", "FILE", arguments.json,
            "the report, or - for standard output" +
                (arguments.json ? " [" + *arguments.json + "]" : ""));
  add_value(command, "--html", "FILE", arguments.html, "also writes a page that needs no network");
  add_value(command, "--junit", "FILE", arguments.junit, "also writes JUnit XML");
  add_value(command, "--csv", "FILE", arguments.csv, "also writes a row for each case");
  CLI::Option* baseline = add_value(command, "--baseline", "FILE", arguments.baseline,
                                    "also compares with this report");
  for (CLI::Option* option : add_gate_options(command, arguments.gate)) option->needs(baseline);
  command.add_flag("--strict", arguments.strict, "exits 3 on a warning or a skip");
}

void add_optional_json(CLI::App& command, std::optional<std::string>& json,
                       const std::string& help) {
  add_value(command, "--json", "FILE", json, help + "; - is standard output");
}

void add_compare_options(CLI::App& command, CompareArguments& arguments) {
  add_required(command, "baseline", "REPORT", arguments.baseline);
  add_required(command, "new", "REPORT", arguments.fresh);
  add_gate_options(command, arguments.gate);
  command.add_flag("--markdown", arguments.markdown, "prints it for a pull request");
  add_optional_json(command, arguments.json, "also writes every difference");
}

void add_report_options(CLI::App& command, ReportArguments& arguments) {
  add_required(command, "reports", "REPORT", arguments.reports, "of shards, or of separate runs");
  add_output_options(command, arguments.output);
  add_value(command, "--brief", "FILE", arguments.brief,
            "also writes a small report, to keep as a baseline");
}

void add_variants(CLI::App& command, Words& variants) {
  add_value(command, "--variant", "NAME", variants,
            fmt::format("declares a deliberate departure: {}",
                        fmt::join(subject::variant_names(), ", ")));
}

// The options that check and watch share.
void add_verdict_options(CLI::App& command, CheckArguments& arguments) {
  add_variants(command, arguments.variants);
  add_value(command, "--allow", "KIND[:TENSORS]", arguments.allowed,
            fmt::format("declares that the job means to do this: {}",
                        fmt::join(verify::allowable_names(), ", ")));
  command.add_flag("--reference", arguments.reference, "also asks for the reference's bits");
  add_output_options(command, arguments.output);
}

void add_reader_option(CLI::App& command, std::string& python) {
  add_value(command, "--subject-python", "[python3]", python,
            "an interpreter with PyTorch, which reads checkpoints")
      ->check(not_empty);
}

void add_check_options(CLI::App& command, CheckArguments& arguments) {
  add_required(command, "places", "TRACE|CHECKPOINT", arguments.places,
               "a trace's folder or a folder of those; a checkpoint's file or folder");
  add_verdict_options(command, arguments);
  add_reader_option(command, arguments.python);
}

void add_watch_options(CLI::App& command, WatchArguments& arguments) {
  command.add_option("command", arguments.command, "the job, as it is usually started")
      ->type_name("-- COMMAND");
  add_value(command, "--trace", "DIR", arguments.trace,
            "where to record; the same for a job's nodes and restarts [a fresh folder]")
      ->check(not_empty);
  add_value(command, "--steps", "LIST", arguments.steps, "records only these, such as 1-3,300");
  add_value(command, "--matrix-elements", "N", arguments.matrix_elements,
            "the most elements of Muon's matrices that a step saves whole [16777216]");
  add_verdict_options(command, arguments.check);
}

void add_diff_options(CLI::App& command, DiffArguments& arguments) {
  add_required(command, "first", "TRACE|CHECKPOINT", arguments.first);
  add_required(command, "second", "TRACE|CHECKPOINT", arguments.second);
  add_variants(command, arguments.variants);
  add_optional_json(command, arguments.json, "also writes the result");
  add_reader_option(command, arguments.python);
}

// The options that run and bench share.
void add_session_options(CLI::App& command, RunArguments& arguments) {
  add_selection(command, arguments.request, arguments.from);
  add_output_options(command, arguments.output);
  command.add_flag("--resume", arguments.resume, "keeps the cases that the same run had finished");
  add_value(command, "--subject-python", "[python3]", arguments.subject_python,
            "the interpreter of a PyTorch subject")
      ->check(not_empty);
  add_value(command, "--comm,--communicator", "[auto]", arguments.comm,
            "threads, mpi or nccl; auto is threads, but under mpirun or srun nccl or else mpi");
  add_value(command, "--timeout", "[600]", arguments.timeout,
            "the seconds within which a lost rank ends the run, and a hung subject its case");
  add_value(command, "--checkpoint-dir", "DIR", arguments.checkpoint_dir,
            "a folder that all ranks see, for the resume check")
      ->check(not_empty);
}

void add_run_options(CLI::App& command, RunArguments& arguments) {
  add_session_options(command, arguments);
  add_value(command, "--jobs", "[1]", arguments.jobs, "small cases at a time");
  CLI::Option* trace =
      add_value(command, "--trace", "DIR", arguments.trace, "records the steps in a folder")
          ->check(not_empty)
          ->excludes("--resume");
  add_value(command, "--trace-steps", "LIST", arguments.trace_steps,
            "records only these, such as 1-3,300")
      ->needs(trace);
}

void add_bench_options(CLI::App& command, RunArguments& arguments) {
  arguments.request.is_timed = true;
  add_session_options(command, arguments);
  add_value(command, "--rounds", "[auto]", arguments.rounds,
            "the samples of each case; auto is 21 to 501");
  CLI::Option* json = add_value(command, "--benchmark-json", "FILE", arguments.benchmark_json,
                                "also writes Google Benchmark's JSON, with a row for each round");
  command
      .add_flag("--benchmark-medians", arguments.benchmark_medians,
                "gives it one row for each case")
      ->needs(json);
}

void add_builder_option(CLI::App& command, suite::Request& request) {
  add_value(command, "--subject-python", "[python3]", request.python,
            "an interpreter with transformers, for a --model that is not built in")
      ->check(not_empty);
}

void add_plan_options(CLI::App& command, PlanArguments& arguments) {
  add_selection(command, arguments.request, arguments.from);
  add_builder_option(command, arguments.request);
  add_optional_json(command, arguments.json, "also writes the plan, with every rank");
}

void add_advise_options(CLI::App& command, AdviseArguments& arguments) {
  add_value(command, "evidence", "TRACE|CHECKPOINT", arguments.evidence,
            "the job's gradients or state; without either, synthetic gradients stand in");
  add_optional_json(command, arguments.json, "also writes the advice, with every candidate");
  add_value(command, "--subject-python", "[python3]", arguments.subject_python,
            "the interpreter that reads a PyTorch checkpoint")
      ->check(not_empty);
  add_settings(command, arguments.request, arguments.from);
}

void add_list_options(CLI::App& command, ListArguments& arguments) {
  add_selection(command, arguments.request, arguments.from);
  add_builder_option(command, arguments.request);
  command.add_flag("--markdown", arguments.markdown, "prints the axes as a Markdown table");
  command.add_flag("--groups", arguments.groups,
                   "prints each case's groups: tensors, count, lr and decay");
}

void add_completion_options(CLI::App& command, CompletionArguments& arguments) {
  command.add_option("shell", arguments.shell)->type_name("SHELL");
  add_value(command, "--words", "TEXT", arguments.words, "how that script asks what may follow");
}

// Lets a switch stand alone, as in Megatron, without taking the suite that follows it for its
// value. Reversed, as CLI11 wants.
Words with_switch_values(Words words) {
  for (size_t index = 0; index < words.size(); ++index) {
    const suite::Axis* axis =
        words[index].starts_with("--") ? suite::find_axis(words[index].substr(2)) : nullptr;
    if (axis == nullptr || axis->domain.type != suite::ValueType::boolean) continue;
    const std::string next =
        index + 1 < words.size() ? split(lowercase(words[index + 1]), ',').front() : "";
    if (next != "true" && next != "false") words[index] += "=true";
  }
  return {words.rbegin(), words.rend()};
}

// Takes what follows `watch ... --` off the words. It is the job's, so no parser may look at it.
Words take_job_command(Words& words) {
  const auto dashes = std::ranges::find(words, "--");
  if (dashes == words.end() || words.front() != "watch") return {};
  Words command(dashes + 1, words.end());
  words.erase(dashes, words.end());
  return command;
}

ExitStatus watch_job(WatchArguments arguments, const Words& command) {
  if (command.empty() || !arguments.command.empty())
    throw InputError(
        fmt::format("watch takes its command after --, as in: optbench watch -- python train.py{}",
                    arguments.command.empty()
                        ? ""
                        : fmt::format("; {} is before it", quote(arguments.command.front()))));
  arguments.command = command;
  return watch(arguments);
}

FlagsByCommand flags_by_command(const CLI::App& app) {
  FlagsByCommand flags;
  for (const CLI::App* command : app.get_subcommands(nullptr)) {
    Words& own = flags[command->get_name()];
    for (const CLI::Option* option : command->get_options()) {
      if (option->nonpositional()) own.push_back("--" + option->get_lnames().front());
    }
  }
  return flags;
}

void refuse_unknown(const CLI::App& app) {
  const std::vector<CLI::App*> chosen = app.get_subcommands();
  for (const std::string& word : app.remaining(true)) {
    if (word == "--") continue;
    Words choices;
    for (const auto& [command, flags] : flags_by_command(app)) {
      if (chosen.empty()) choices.push_back(command);
      if (!chosen.empty() && chosen.front()->get_name() == command) choices = flags;
    }
    throw InputError(fmt::format("unknown {} {}; {}", chosen.empty() ? "command" : "argument",
                                 quote(word), suggest(word.substr(0, word.find('=')), choices)));
  }
}

ExitStatus dispatch(int argc, char** argv) {
  CLI::App app(
      "Tells whether an optimizer is right, whether its precision is enough, and what it costs.",
      "optbench");
  app.allow_extras();
  app.require_subcommand(0, 1);
  app.set_version_flag("--version", fmt::format("optbench {}", version()));
  app.footer(
      "Comma lists multiply, and optbench list shows each flag's values.\n"
      "Exit status: 0 all passed, 1 a failure or a regression, 2 bad usage or input, 3 no "
      "verdict.");
  app.get_formatter()->column_width(42);

  // By command: what runs it, with the arguments that the parser will have filled in.
  std::map<std::string, std::function<ExitStatus()>> actions{{"info", &info}};
  const auto add = [&]<class Arguments>(const char* name,
                                        void (*add_options)(CLI::App&, Arguments&), auto action,
                                        const char* help) {
    const auto arguments = std::make_shared<Arguments>();
    add_options(*app.add_subcommand(name, help), *arguments);
    actions[name] = [=] { return action(*arguments); };
  };
  add("run", &add_run_options, &run,
      "runs suites, or the product of the axis flags; quick by default");
  Words given(argv + 1, argv + argc);
  const Words job = take_job_command(given);
  const auto watching = [&](const WatchArguments& arguments) { return watch_job(arguments, job); };
  add("watch", &add_watch_options, watching,
      "runs a training job unchanged, records its steps and judges them");
  add("check", &add_check_options, &check,
      "judges a checkpoint, or steps that were recorded from any optimizer");
  add("diff", &add_diff_options, &diff,
      "compares two checkpoints, or shows where two recorded runs part");
  add("advise", &add_advise_options, &recommend,
      "recommends the cheapest safe formats, from a trace, a checkpoint or a recipe");
  add("bench", &add_bench_options, &run,
      "checks cases, then times them against the roofline; speed by default");
  add("compare", &add_compare_options, &compare,
      "the regression gate: compares a report with a baseline");
  add("report", &add_report_options, &merge,
      "merges reports, and writes them as HTML, JUnit or CSV");
  add("plan", &add_plan_options, &plan,
      "shows each rank's memory and traffic under a layout; allocates nothing");
  add("list", &add_list_options, &list,
      "shows the suites and axes, or the cases that run would run");
  app.add_subcommand("info", "shows the build, the processor and the GPU");
  const auto completion = [&](const auto& words) { return complete(words, flags_by_command(app)); };
  add("completion", &add_completion_options, completion,
      "prints the completion script for bash, zsh or fish");

  try {
    app.parse(with_switch_values(given));
  } catch (const CLI::Success& request) {
    app.exit(request);
    return ExitStatus::passed;
  } catch (const CLI::ParseError& error) {
    throw InputError(error.what());
  }
  refuse_unknown(app);
  if (!app.get_subcommands().empty()) return actions.at(app.get_subcommands()[0]->get_name())();
  std::cerr << app.help();
  return ExitStatus::bad_input;
}

}  // namespace
}  // namespace optbench::cli

int main(int argc, char** argv) {
  using optbench::run::ExitStatus;
  // A reader that stops early, such as head, must not cost the run its report.
  optbench::cli::set_own_disposition(SIGPIPE, SIG_IGN);
  // A file that is too large is then an error like a full disk.
  optbench::cli::set_own_disposition(SIGXFSZ, SIG_IGN);
  optbench::cli::watch_standard_output();
  const auto complain = [](const std::exception& error, ExitStatus status) {
    std::cerr << "optbench: " << optbench::printable(error.what()) << '\n';
    return static_cast<int>(status);
  };
  try {
    return static_cast<int>(
        optbench::cli::unless_output_was_lost(optbench::cli::dispatch(argc, argv)));
  } catch (const optbench::InputError& error) {
    return complain(error, ExitStatus::bad_input);
  } catch (const std::exception& error) {
    return complain(error, ExitStatus::no_verdict);
  }
}
