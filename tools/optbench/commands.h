// The subcommands, once their arguments are parsed. Each may throw InputError.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "lib/import/importer.h"
#include "lib/run/case_result.h"

namespace optbench::cli {

struct GateArguments {
  std::string max_slowdown = "5%";
  bool allow_bit_changes = false;
};

inline constexpr const char* kDefaultReport = "results/latest.json";

struct OutputArguments {
  std::optional<std::string> json = kDefaultReport;
  std::optional<std::string> junit = std::nullopt;
  std::optional<std::string> html = std::nullopt;
  std::optional<std::string> csv = std::nullopt;
  std::optional<std::string> baseline = std::nullopt;
  GateArguments gate = {};
  bool strict = false;
};

// Of run, and of bench, which sets request.is_timed.
struct RunArguments {
  suite::Request request;
  importer::RecipeSource from;
  OutputArguments output;
  bool resume = false;
  std::string jobs = "1";
  std::string trace;
  std::optional<std::string> trace_steps;
  std::string comm = "auto";
  std::optional<std::string> timeout;
  std::string checkpoint_dir;
  std::string subject_python = "python3";
  // Only bench has these.
  std::string rounds = "auto";
  std::optional<std::string> benchmark_json;
  bool benchmark_medians = false;
};

struct CheckArguments {
  std::vector<std::string> places;  // of traces and checkpoints
  std::vector<std::string> variants;
  std::vector<std::string> allowed;
  OutputArguments output;
  bool reference = false;
  std::string python = "python3";
};

struct WatchArguments {
  std::vector<std::string> command;
  std::optional<std::string> trace;
  std::optional<std::string> steps;
  std::optional<std::string> matrix_elements;
  CheckArguments check;  // with no places
};

struct DiffArguments {
  std::string first;
  std::string second;
  std::vector<std::string> variants;
  std::optional<std::string> json;
  std::string python = "python3";
};

struct CompareArguments {
  std::string baseline;
  std::string fresh;
  GateArguments gate;
  bool markdown = false;
  std::optional<std::string> json;
};

struct ReportArguments {
  std::vector<std::string> reports;
  OutputArguments output{std::nullopt};
  std::optional<std::string> brief;
};

struct PlanArguments {
  suite::Request request;
  importer::RecipeSource from;
  std::optional<std::string> json;
};

struct AdviseArguments {
  std::optional<std::string> evidence;  // a trace or a checkpoint
  suite::Request request;
  importer::RecipeSource from;
  std::optional<std::string> json;
  std::string subject_python = "python3";
};

struct ListArguments {
  suite::Request request;
  importer::RecipeSource from;
  bool groups = false;
};

struct CompletionArguments {
  std::string shell;
  std::optional<std::string> words;  // those typed so far, one to a line
};

using FlagsByCommand = std::map<std::string, std::vector<std::string>>;

run::ExitStatus run(const RunArguments& arguments);
run::ExitStatus check(const CheckArguments& arguments);
run::ExitStatus watch(const WatchArguments& arguments);
run::ExitStatus diff(const DiffArguments& arguments);
run::ExitStatus compare(const CompareArguments& arguments);
run::ExitStatus merge(const ReportArguments& arguments);
run::ExitStatus plan(const PlanArguments& arguments);
run::ExitStatus recommend(const AdviseArguments& arguments);
run::ExitStatus list(const ListArguments& arguments);
run::ExitStatus info();
run::ExitStatus complete(const CompletionArguments& arguments, const FlagsByCommand& flags);

}  // namespace optbench::cli
