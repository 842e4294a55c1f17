// The subcommands, once their arguments are parsed. Each may throw InputError.
#pragma once

#include <optional>
#include <string>

#include "lib/suite/case_result.h"
#include "lib/suite/selection.h"

namespace optbench::cli {

struct RunArguments {
  suite::Request request;
  std::string json = "results/latest.json";
  std::string trace;
  std::optional<std::string> trace_steps;
  bool strict = false;
  std::string comm = "auto";
  std::optional<std::string> timeout;
  std::string checkpoint_dir;
  std::string subject_python = "python3";
};

struct BenchArguments {
  RunArguments run;
  std::string rounds = "21";
  std::optional<std::string> benchmark_json;
  bool benchmark_medians = false;
};

struct CheckArguments {
  std::vector<std::string> traces;
  std::vector<std::string> variants;
  std::string json = "results/latest.json";
  bool reference = false;
  bool strict = false;
};

struct DiffArguments {
  std::string first;
  std::string second;
  std::vector<std::string> variants;
  std::optional<std::string> json;
};

struct PlanArguments {
  suite::Request request;
  std::optional<std::string> json;
};

struct ListArguments {
  suite::Request request;
  bool markdown = false;
  bool groups = false;
};

suite::ExitStatus run(const RunArguments& arguments);
suite::ExitStatus bench(const BenchArguments& arguments);
suite::ExitStatus check(const CheckArguments& arguments);
suite::ExitStatus diff(const DiffArguments& arguments);
suite::ExitStatus plan(const PlanArguments& arguments);
suite::ExitStatus list(const ListArguments& arguments);
suite::ExitStatus info();

}  // namespace optbench::cli
