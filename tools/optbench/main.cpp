// The only file that includes CLI11, which is slow to compile.
#include <fmt/format.h>
#include <fmt/ranges.h>

#include <CLI/CLI.hpp>
#include <csignal>
#include <iostream>

#include "lib/core/errors.h"
#include "lib/core/text.h"
#include "lib/core/version.h"
#include "lib/import/frameworks.h"
#include "lib/report/terminal/catalogue.h"
#include "lib/verify/allowances.h"
#include "tools/optbench/commands.h"
#include "tools/optbench/help.h"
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

void add_required(CLI::App& command, const char* name, auto& value) {
  command.add_option(name, value)->required();
}

// The options that are added after this stand under that heading in --help-all.
void begin_group(CLI::App& command, const std::string& heading) {
  command.option_defaults()->group(heading);
}

// The options that describe a case: a recipe, and the axes.
void add_settings(CLI::App& command, suite::Request& request, importer::RecipeSource& source) {
  begin_group(command, "Settings from your job");
  CLI::Option* from =
      add_value(command, "--from", "FILE", source.file,
                "takes settings from a job's launch script, config, trace or checkpoint");
  add_value(command, "--set", "NAME=VALUE", source.answers,
            "gives a shell variable or a key of the --from file")
      ->needs(from);
  add_value(command, "--allow", "KEY", source.allowed,
            "gives a verdict although optbench cannot apply this setting of the --from file")
      ->needs(from);
  add_value(command, "--framework", "NAME", source.framework,
            fmt::format("the framework that the --from file is for, if its keys do not show it: {}",
                        fmt::join(importer::framework_options(), ", ")))
      ->needs(from);
  for (const suite::Axis& axis : suite::axes()) {
    std::string names = suite::flag_of(axis.name);
    for (const std::string& alias : axis.aliases) names += "," + suite::flag_of(alias);
    const auto set = [&request, &axis](const Words& items) { request.flags[axis.name] = items; };
    command.add_option_function<Words>(names, set, axis.help)
        ->type_name("")
        ->default_str(axis.fallback)
        ->allow_extra_args(false)
        ->group(axis.section);
  }
}

void add_selection(CLI::App& command, suite::Request& request, importer::RecipeSource& source) {
  begin_group(command, "Choosing cases");
  command.add_option("suites", request.suites);
  add_value(command, "--filter", "GLOB", request.filters,
            "keeps the cases whose id matches, such as '*bf16*'");
  add_value(command, "--shard", "I/N", request.shard, "keeps every Nth case, from the Ith on");
  add_settings(command, request, source);
}

std::array<CLI::Option*, 2> add_gate_options(CLI::App& command, GateArguments& arguments) {
  return {add_value(command, "--max-slowdown", "PERCENT", arguments.max_slowdown,
                    "the most that a step may be slower than the baseline's")
              ->capture_default_str(),
          command.add_flag("--allow-bit-changes", arguments.allow_bit_changes,
                           "accepts results whose bits differ from the baseline's")};
}

void add_output_options(CLI::App& command, OutputArguments& arguments) {
  begin_group(command, "Reports and the regression gate");
  add_value(command, "--json", "FILE", arguments.json,
            "writes the report as JSON; - is standard output")
      ->default_str(arguments.json.value_or(""));
  add_value(command, "--html", "FILE", arguments.html,
            "writes the report as a page with charts, which needs no network");
  add_value(command, "--junit", "FILE", arguments.junit, "writes the report as JUnit XML");
  add_value(command, "--csv", "FILE", arguments.csv, "writes a CSV row for each case");
  CLI::Option* baseline = add_value(command, "--baseline", "FILE", arguments.baseline,
                                    "fails on any regression from this earlier JSON report");
  for (CLI::Option* option : add_gate_options(command, arguments.gate)) option->needs(baseline);
  command.add_flag("--strict", arguments.strict,
                   "gives no verdict (exit status 3) if a case warns or is skipped");
}

void add_optional_json(CLI::App& command, std::optional<std::string>& json,
                       const std::string& what) {
  add_value(command, "--json", "FILE", json, "writes " + what + " as JSON; - is standard output");
}

void add_python_option(CLI::App& command, std::string& python, const std::string& help) {
  add_value(command, "--subject-python", "PATH", python, help)
      ->check(not_empty)
      ->capture_default_str();
}

void add_reader_option(CLI::App& command, std::string& python) {
  add_python_option(command, python, "a Python with PyTorch, to read checkpoints");
}

void add_builder_option(CLI::App& command, suite::Request& request) {
  add_python_option(command, request.python,
                    "a Python with transformers, for a --model that is not built in");
}

void add_compare_options(CLI::App& command, CompareArguments& arguments) {
  add_required(command, "baseline", arguments.baseline);
  add_required(command, "new", arguments.fresh);
  add_gate_options(command, arguments.gate);
  command.add_flag("--markdown", arguments.markdown,
                   "prints the comparison as Markdown, for a pull request");
  add_optional_json(command, arguments.json, "every difference");
}

void add_report_options(CLI::App& command, ReportArguments& arguments) {
  add_required(command, "reports", arguments.reports);
  add_output_options(command, arguments.output);
  add_value(command, "--brief", "FILE", arguments.brief,
            "writes a small JSON report, to keep as a baseline");
}

void add_variants(CLI::App& command, Words& variants) {
  add_value(command, "--variant", "NAME", variants,
            fmt::format("declares that the optimizer departs from the usual formula on purpose: {}",
                        fmt::join(subject::variant_names(), ", ")));
}

// The options that check and watch share.
void add_verdict_options(CLI::App& command, CheckArguments& arguments) {
  begin_group(command, "What is checked");
  add_value(
      command, "--allow", "KIND[:TENSORS]", arguments.allowed,
      fmt::format("declares that the job does on purpose what would fail; a failure names the "
                  "kind that it needs: {}",
                  fmt::join(verify::allowable_names(), ", ")));
  add_variants(command, arguments.variants);
  command.add_flag("--reference", arguments.reference,
                   "also requires the bits of optbench's reference, as few optimizers promise");
  add_output_options(command, arguments.output);
}

void add_check_options(CLI::App& command, CheckArguments& arguments) {
  add_required(command, "places", arguments.places);
  add_reader_option(command, arguments.python);
  add_verdict_options(command, arguments);
}

void add_watch_options(CLI::App& command, WatchArguments& arguments) {
  begin_group(command, "Recording");
  command.add_option("command", arguments.command);
  add_value(command, "--trace", "DIR", arguments.trace,
            "the folder to record into; give the same to all of a job's nodes and restarts")
      ->check(not_empty)
      ->default_str("a new one in optbench-traces");
  add_value(command, "--steps", "LIST", arguments.steps,
            "records only these steps, such as 1-3,300");
  add_value(command, "--matrix-elements", "N", arguments.matrix_elements,
            "the most elements of Muon's matrices that a step saves whole")
      ->default_str("16777216");
  add_verdict_options(command, arguments.check);
}

void add_diff_options(CLI::App& command, DiffArguments& arguments) {
  add_required(command, "first", arguments.first);
  add_required(command, "second", arguments.second);
  add_variants(command, arguments.variants);
  add_optional_json(command, arguments.json, "the result");
  add_reader_option(command, arguments.python);
}

// The options that run and bench share.
void add_session_options(CLI::App& command, RunArguments& arguments) {
  add_selection(command, arguments.request, arguments.from);
  add_output_options(command, arguments.output);
  begin_group(command, "Running");
  command.add_flag("--resume", arguments.resume,
                   "goes on from an interrupted run of this command, and keeps its finished cases");
  add_python_option(command, arguments.subject_python,
                    "the Python that runs a PyTorch --subject, and builds a --model that is not "
                    "built in");
  add_value(
      command, "--comm,--communicator", "KIND", arguments.comm,
      "how ranks communicate: threads, mpi or nccl; auto is threads, but under mpirun or srun "
      "it is nccl or else mpi")
      ->capture_default_str();
  add_value(command, "--timeout", "SECONDS", arguments.timeout,
            "how long to wait before a lost rank ends the run, or a hung subject its case")
      ->default_str("600");
  add_value(command, "--checkpoint-dir", "DIR", arguments.checkpoint_dir,
            "a folder that all ranks see, for the files of the resume check")
      ->check(not_empty);
}

void add_run_options(CLI::App& command, RunArguments& arguments) {
  add_session_options(command, arguments);
  add_value(command, "--jobs", "N", arguments.jobs, "how many small cases run at a time")
      ->capture_default_str();
  CLI::Option* trace = add_value(command, "--trace", "DIR", arguments.trace,
                                 "records the steps into this folder, as a trace")
                           ->check(not_empty)
                           ->excludes("--resume");
  add_value(command, "--trace-steps", "LIST", arguments.trace_steps,
            "the steps that --trace records, such as 1-3,300")
      ->needs(trace);
}

void add_bench_options(CLI::App& command, RunArguments& arguments) {
  arguments.request.is_timed = true;
  add_session_options(command, arguments);
  begin_group(command, "Timing");
  add_value(command, "--rounds", "N", arguments.rounds,
            "how often each case is timed; auto is 21 to 501")
      ->capture_default_str();
  CLI::Option* json = add_value(command, "--benchmark-json", "FILE", arguments.benchmark_json,
                                "writes Google Benchmark's JSON, with a row for each round");
  command
      .add_flag("--benchmark-medians", arguments.benchmark_medians,
                "gives the --benchmark-json file one row for each case")
      ->needs(json);
}

void add_plan_options(CLI::App& command, PlanArguments& arguments) {
  add_builder_option(command, arguments.request);
  add_optional_json(command, arguments.json, "the plan of every rank");
  add_selection(command, arguments.request, arguments.from);
}

void add_advise_options(CLI::App& command, AdviseArguments& arguments) {
  add_value(command, "evidence", "", arguments.evidence, "");
  add_optional_json(command, arguments.json, "the advice and every candidate");
  add_reader_option(command, arguments.subject_python);
  add_settings(command, arguments.request, arguments.from);
  // The evidence gives these, and advise does not fall back on the defaults of run.
  for (const char* flag : {"--model", "--lr"}) command.get_option(flag)->default_str("");
}

void add_list_options(CLI::App& command, ListArguments& arguments) {
  command.add_flag("--groups", arguments.groups,
                   "prints each case's parameter groups, with their tensors, lr and decay");
  add_builder_option(command, arguments.request);
  add_selection(command, arguments.request, arguments.from);
}

void add_completion_options(CLI::App& command, CompletionArguments& arguments) {
  command.add_option("shell", arguments.shell);
  add_value(command, "--words", "TEXT", arguments.words,
            "prints what may follow these words; the completion script calls this");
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

// The command's own flags, without those that ask for help.
std::vector<FlagHelp> flags_of(const CLI::App& command) {
  std::vector<FlagHelp> flags;
  for (const CLI::Option* option : command.get_options()) {
    if (!option->nonpositional() || option == command.get_help_ptr() ||
        option == command.get_help_all_ptr())
      continue;
    const Words& names = option->get_lnames();
    // watch has a --steps of its own, which is no axis.
    const suite::Axis* axis = suite::find_axis(names.front());
    if (axis != nullptr && axis->section != option->get_group()) axis = nullptr;
    const std::string type = option->get_expected_max() == 0 ? "" : option->get_type_name();
    std::string meaning = option->get_description();
    if (axis == nullptr && names.size() > 1) meaning += "; also spelt --" + names.back();
    flags.push_back({"--" + names.front(), type, meaning, option->get_default_str(),
                     option->get_group(), axis});
  }
  return flags;
}

std::string help_text(const CLI::App& app, bool with_all_flags) {
  const std::vector<CLI::App*> chosen = app.get_subcommands();
  if (!with_all_flags)
    return chosen.empty() ? overview_text()
                          : short_help(page_of(chosen[0]->get_name()), flags_of(*chosen[0]));
  Words parts;
  if (chosen.empty()) parts.push_back(overview_text());
  bool has_axes = false;
  for (const CommandPage& page : command_pages()) {
    if (!chosen.empty() && chosen[0]->get_name() != page.name) continue;
    const std::vector<FlagHelp> flags = flags_of(*app.get_subcommand(std::string(page.name)));
    parts.push_back(long_help(page, flags));
    has_axes = has_axes || std::ranges::any_of(flags, &FlagHelp::axis);
  }
  if (has_axes) parts.push_back(report::axes_text());
  return fmt::format("{}", fmt::join(parts, "\n"));
}

// Rewords CLI11's message where that names an option's internals, and says where to find help.
std::string usage_problem(const CLI::App& app, const CLI::ParseError& error) {
  const std::vector<CLI::App*> chosen = app.get_subcommands();
  std::string text = error.what();
  if (chosen.empty()) return text + "; see optbench --help";
  const CommandPage& page = page_of(chosen[0]->get_name());
  if (error.get_name() == "RequiredError")
    text = "an argument is missing; the usage is: " + usage_of(page);
  if (error.get_name() == "ArgumentMismatch" && text.ends_with(" missing"))
    text = text.substr(0, text.find(':')) + " needs a value";
  return fmt::format("{}; see optbench {} --help", text, page.name);
}

void refuse_unknown(const CLI::App& app) {
  const std::vector<CLI::App*> chosen = app.get_subcommands();
  for (const std::string& word : app.remaining(true)) {
    if (word == "--") continue;
    const FlagsByCommand flags = flags_by_command(app);
    if (chosen.empty()) {
      Words commands;
      for (const auto& entry : flags) commands.push_back(entry.first);
      throw InputError(fmt::format("unknown command {}; {}", quote(word), suggest(word, commands)));
    }
    const std::string& command = chosen[0]->get_name();
    const std::string flag = word.substr(0, word.find('='));
    std::optional<std::string> near = nearest(flag, flags.at(command));
    // A user may type a column's head, such as --beta2 for --adam-beta2.
    for (const suite::Axis& axis : suite::axes()) {
      const std::string full = suite::flag_of(axis.name);
      if (!near && flag == "--" + axis.label && std::ranges::count(flags.at(command), full) > 0)
        near = full;
    }
    throw InputError(fmt::format("unknown argument {}; {} optbench {} --help-all", quote(word),
                                 near ? fmt::format("did you mean '{}'? See", *near) : "see",
                                 command));
  }
}

ExitStatus dispatch(int argc, char** argv) {
  CLI::App app("", "optbench");
  app.allow_extras();
  app.require_subcommand(0, 1);
  app.set_version_flag("--version", fmt::format("optbench {}", version()));
  app.set_help_all_flag("--help-all");
  begin_group(app, "Flags");

  // By command: what runs it, with the arguments that the parser will have filled in.
  std::map<std::string, std::function<ExitStatus()>> actions{{"info", &info}};
  const auto add = [&]<class Arguments>(const char* name,
                                        void (*add_options)(CLI::App&, Arguments&), auto action) {
    const auto arguments = std::make_shared<Arguments>();
    add_options(*app.add_subcommand(name), *arguments);
    actions[name] = [=] { return action(*arguments); };
  };
  Words given(argv + 1, argv + argc);
  // "optbench help run" is "optbench run --help".
  if (!given.empty() && given.front() == "help") {
    given.erase(given.begin());
    given.emplace_back("--help");
  }
  const Words job = take_job_command(given);
  add("run", &add_run_options, &run);
  add("watch", &add_watch_options,
      [&](const WatchArguments& arguments) { return watch_job(arguments, job); });
  add("check", &add_check_options, &check);
  add("diff", &add_diff_options, &diff);
  add("advise", &add_advise_options, &recommend);
  add("bench", &add_bench_options, &run);
  add("compare", &add_compare_options, &compare);
  add("report", &add_report_options, &merge);
  add("plan", &add_plan_options, &plan);
  add("list", &add_list_options, &list);
  app.add_subcommand("info");
  add("completion", &add_completion_options,
      [&](const auto& words) { return complete(words, flags_by_command(app)); });

  try {
    app.parse(with_switch_values(given));
  } catch (const CLI::CallForVersion& request) {
    app.exit(request);
    return ExitStatus::passed;
  } catch (const CLI::Success& request) {
    std::cout << help_text(app, request.get_name() == "CallForAllHelp");
    return ExitStatus::passed;
  } catch (const CLI::ParseError& error) {
    throw InputError(usage_problem(app, error));
  }
  refuse_unknown(app);
  if (!app.get_subcommands().empty()) return actions.at(app.get_subcommands()[0]->get_name())();
  std::cerr << overview_text();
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
