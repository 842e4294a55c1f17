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
};

struct ListArguments {
  suite::Request request;
  bool markdown = false;
  bool groups = false;
};

suite::ExitStatus run(const RunArguments& arguments);
suite::ExitStatus list(const ListArguments& arguments);
suite::ExitStatus info();

}  // namespace optbench::cli
