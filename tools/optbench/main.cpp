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

namespace optbench::cli {
namespace {

using run::ExitStatus;

std::string not_empty(const std::string& text) { return text.empty() ? "it needs a name" : ""; }

CLI::Option* add_text(CLI::App& command, const std::string& flag, std::optional<std::string>& value,
                      const std::string& help) {
  return command.add_option_function<std::string>(
      flag, [&value](const std::string& text) { value = text; }, help);
}

CLI::Option* add_file(CLI::App& command, const std::string& flag, std::optional<std::string>& value,
                      const std::string& help) {
  return add_text(command, flag, value, help)->type_name("FILE");
}

void add_selection(CLI::App& command, suite::Request& request, importer::RecipeSource& source) {
  command.add_option("suites", request.suites, "built-in suites, or suite files")
      ->type_name("SUITE|FILE");
  CLI::Option* from = add_file(
      command, "--from", source.file,
      "takes settings from a Megatron script, a NeMo or Megatron-Bridge YAML, or a DeepSpeed JSON");
  command.add_option("--set", source.answers, "gives a variable or a key of that file")
      ->type_name("NAME=VALUE")
      ->allow_extra_args(false)
      ->needs(from);
  command.add_option("--filter", request.filters, "keeps the cases whose id matches")
      ->type_name("GLOB")
      ->allow_extra_args(false);
  add_text(command, "--shard", request.shard, "keeps every Nth case, from the Ith on")
      ->type_name("I/N");
  for (const suite::Axis& axis : suite::axes()) {
    std::string names = suite::flag_of(axis.name);
    for (const std::string& alias : axis.aliases) names += "," + suite::flag_of(alias);
    command
        .add_option_function<std::vector<std::string>>(
            names,
            [&request, &axis](const std::vector<std::string>& items) {
              request.flags[axis.name] = items;
            },
            axis.help)
        ->type_name(axis.fallback.empty() || axis.fallback.size() > 16 ? ""
                                                                       : "[" + axis.fallback + "]")
        ->allow_extra_args(false)
        ->group(axis.section);
  }
}

std::array<CLI::Option*, 2> add_gate_options(CLI::App& command, GateArguments& arguments) {
  return {command
              .add_option("--max-slowdown", arguments.max_slowdown,
                          "the most that a step may have slowed")
              ->type_name("[5%]"),
          command.add_flag("--allow-bit-changes", arguments.allow_bit_changes,
                           "accepts a changed digest")};
}

void add_output_options(CLI::App& command, OutputArguments& arguments) {
  add_file(command, "--json", arguments.json,
           "the report, or - for standard output" +
               (arguments.json ? " [" + *arguments.json + "]" : ""));
  add_file(command, "--html", arguments.html, "also writes a page that needs no network");
  add_file(command, "--junit", arguments.junit, "also writes JUnit XML");
  add_file(command, "--csv", arguments.csv, "also writes a row for each case");
  CLI::Option* baseline =
      add_file(command, "--baseline", arguments.baseline, "also compares with this report");
  for (CLI::Option* option : add_gate_options(command, arguments.gate)) option->needs(baseline);
  command.add_flag("--strict", arguments.strict, "exits 3 on a warning or a skip");
}

void add_optional_json(CLI::App& command, std::optional<std::string>& json,
                       const std::string& help) {
  add_file(command, "--json", json, help + "; - is standard output");
}

void add_compare_options(CLI::App& command, CompareArguments& arguments) {
  command.add_option("baseline", arguments.baseline)->type_name("REPORT")->required();
  command.add_option("new", arguments.fresh)->type_name("REPORT")->required();
  add_gate_options(command, arguments.gate);
  command.add_flag("--markdown", arguments.markdown, "prints it for a pull request");
  add_optional_json(command, arguments.json, "also writes every difference");
}

void add_report_options(CLI::App& command, ReportArguments& arguments) {
  command.add_option("reports", arguments.reports, "of shards, or of separate runs")
      ->type_name("REPORT")
      ->required();
  add_output_options(command, arguments.output);
  add_file(command, "--brief", arguments.brief,
           "also writes a small report, to keep as a baseline");
}

void add_variants(CLI::App& command, std::vector<std::string>& variants) {
  command
      .add_option("--variant", variants,
                  fmt::format("declares a deliberate departure: {}",
                              fmt::join(subject::variant_names(), ", ")))
      ->type_name("NAME")
      ->allow_extra_args(false);
}

void add_check_options(CLI::App& command, CheckArguments& arguments) {
  command.add_option("traces", arguments.traces, "folders of step files, or of such folders")
      ->type_name("TRACE")
      ->required();
  add_variants(command, arguments.variants);
  command
      .add_option("--allow", arguments.allowed,
                  fmt::format("declares that the job means to do this: {}",
                              fmt::join(verify::allowable_names(), ", ")))
      ->type_name("KIND[:TENSORS]")
      ->allow_extra_args(false);
  command.add_flag("--reference", arguments.reference, "also asks for the reference's bits");
  add_output_options(command, arguments.output);
}

void add_diff_options(CLI::App& command, DiffArguments& arguments) {
  command.add_option("first", arguments.first)->type_name("TRACE")->required();
  command.add_option("second", arguments.second)->type_name("TRACE")->required();
  add_variants(command, arguments.variants);
  add_optional_json(command, arguments.json, "also writes the result");
}

void add_run_options(CLI::App& command, RunArguments& arguments) {
  add_output_options(command, arguments.output);
  command.add_flag("--resume", arguments.resume, "keeps the cases that the same run had finished");
  command
      .add_option("--subject-python", arguments.subject_python,
                  "the interpreter of a PyTorch subject")
      ->type_name("[python3]")
      ->check(not_empty);
  command
      .add_option(
          "--comm,--communicator", arguments.comm,
          "threads, mpi or nccl; auto is threads, but under mpirun or srun nccl or else mpi")
      ->type_name("[auto]");
  add_text(command, "--timeout", arguments.timeout,
           "the seconds within which a lost rank ends the run, and a hung subject its case")
      ->type_name("[600]");
  command
      .add_option("--checkpoint-dir", arguments.checkpoint_dir,
                  "a folder that all ranks see, for the resume check")
      ->type_name("DIR")
      ->check(not_empty);
}

void add_untimed_options(CLI::App& command, RunArguments& arguments) {
  command.add_option("--jobs", arguments.jobs, "small cases at a time")->type_name("[1]");
  CLI::Option* trace =
      command.add_option("--trace", arguments.trace, "records the steps in a folder")
          ->type_name("DIR")
          ->check(not_empty)
          ->excludes("--resume");
  add_text(command, "--trace-steps", arguments.trace_steps, "records only these, such as 1-3,300")
      ->type_name("LIST")
      ->needs(trace);
}

void add_bench_options(CLI::App& command, BenchArguments& arguments) {
  add_run_options(command, arguments.run);
  command.add_option("--rounds", arguments.rounds, "the samples of each case; auto is 21 to 501")
      ->type_name("[auto]");
  CLI::Option* json = add_file(command, "--benchmark-json", arguments.benchmark_json,
                               "also writes Google Benchmark's JSON, with a row for each round");
  command
      .add_flag("--benchmark-medians", arguments.benchmark_medians,
                "gives it one row for each case")
      ->needs(json);
}

// Lets a switch stand alone, as in Megatron, without taking the suite that follows it for its
// value. Reversed, as CLI11 wants.
std::vector<std::string> with_switch_values(std::vector<std::string> words) {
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

FlagsByCommand flags_by_command(const CLI::App& app) {
  FlagsByCommand flags;
  for (const CLI::App* command : app.get_subcommands(nullptr)) {
    std::vector<std::string>& own = flags[command->get_name()];
    for (const CLI::Option* option : command->get_options()) {
      if (option->nonpositional()) own.push_back(option->get_name());
    }
  }
  return flags;
}

void refuse_unknown(const CLI::App& app) {
  const std::vector<CLI::App*> chosen = app.get_subcommands();
  for (const std::string& word : app.remaining(true)) {
    if (word == "--") continue;
    std::vector<std::string> choices;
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

  RunArguments run_arguments;
  CLI::App* run_command =
      app.add_subcommand("run", "runs suites, or the product of the axis flags; quick by default");
  add_selection(*run_command, run_arguments.request, run_arguments.from);
  add_run_options(*run_command, run_arguments);
  add_untimed_options(*run_command, run_arguments);
  CheckArguments check_arguments;
  CLI::App* check_command =
      app.add_subcommand("check", "judges steps that were recorded from any optimizer");
  add_check_options(*check_command, check_arguments);
  DiffArguments diff_arguments;
  CLI::App* diff_command =
      app.add_subcommand("diff", "shows where two recorded runs first part, and why");
  add_diff_options(*diff_command, diff_arguments);
  BenchArguments bench_arguments;
  CLI::App* bench_command = app.add_subcommand(
      "bench", "checks cases, then times them against the roofline; speed by default");
  add_selection(*bench_command, bench_arguments.run.request, bench_arguments.run.from);
  add_bench_options(*bench_command, bench_arguments);
  CompareArguments compare_arguments;
  CLI::App* compare_command =
      app.add_subcommand("compare", "the regression gate: compares a report with a baseline");
  add_compare_options(*compare_command, compare_arguments);
  ReportArguments report_arguments;
  CLI::App* report_command =
      app.add_subcommand("report", "merges reports, and writes them as HTML, JUnit or CSV");
  add_report_options(*report_command, report_arguments);
  PlanArguments plan_arguments;
  CLI::App* plan_command = app.add_subcommand(
      "plan", "shows each rank's memory and traffic under a layout; allocates nothing");
  add_selection(*plan_command, plan_arguments.request, plan_arguments.from);
  add_optional_json(*plan_command, plan_arguments.json, "also writes the plan, with every rank");

  ListArguments list_arguments;
  CLI::App* list_command =
      app.add_subcommand("list", "shows the suites and axes, or the cases that run would run");
  add_selection(*list_command, list_arguments.request, list_arguments.from);
  list_command->add_flag("--markdown", list_arguments.markdown,
                         "prints the axes as a Markdown table");
  list_command->add_flag("--groups", list_arguments.groups,
                         "prints each case's groups: tensors, count, lr and decay");
  CLI::App* info_command = app.add_subcommand("info", "shows the build, the processor and the GPU");
  CompletionArguments completion_arguments;
  CLI::App* completion_command =
      app.add_subcommand("completion", "prints the completion script for bash, zsh or fish");
  completion_command->add_option("shell", completion_arguments.shell)->type_name("SHELL");
  add_text(*completion_command, "--words", completion_arguments.words,
           "how that script asks what may follow");

  try {
    app.parse(with_switch_values({argv + 1, argv + argc}));
  } catch (const CLI::Success& request) {
    app.exit(request);
    return ExitStatus::passed;
  } catch (const CLI::ParseError& error) {
    throw InputError(error.what());
  }
  refuse_unknown(app);
  if (run_command->parsed()) return run(run_arguments);
  if (check_command->parsed()) return check(check_arguments);
  if (diff_command->parsed()) return diff(diff_arguments);
  if (bench_command->parsed()) return bench(bench_arguments);
  if (compare_command->parsed()) return compare(compare_arguments);
  if (report_command->parsed()) return merge(report_arguments);
  if (plan_command->parsed()) return plan(plan_arguments);
  if (list_command->parsed()) return list(list_arguments);
  if (info_command->parsed()) return info();
  if (completion_command->parsed()) return complete(completion_arguments, flags_by_command(app));
  std::cerr << app.help();
  return ExitStatus::bad_input;
}

}  // namespace
}  // namespace optbench::cli

int main(int argc, char** argv) {
  using optbench::run::ExitStatus;
  // A reader that stops early, such as head, must not cost the run its report.
  std::signal(SIGPIPE, SIG_IGN);
  // A file that is too large is then an error like a full disk.
  std::signal(SIGXFSZ, SIG_IGN);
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
