#include "tools/optbench/output.h"

#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <iostream>

#include "lib/core/errors.h"
#include "lib/core/text.h"
#include "lib/report/export/exports.h"
#include "lib/report/gate/comparison_text.h"
#include "lib/report/journal.h"
#include "lib/report/json_report.h"
#include "lib/report/terminal/text_layout.h"
#include "tools/optbench/standard_output.h"

namespace optbench::cli {
namespace {

namespace fs = std::filesystem;
using run::ExitStatus;

bool is_one_place(const report::Destination& first, const report::Destination& second) {
  if (first.is_standard_output() || second.is_standard_output())
    return first.is_standard_output() == second.is_standard_output();
  std::error_code ignored;
  const auto place = [&](const fs::path& path) {
    return fs::weakly_canonical(fs::absolute(path, ignored), ignored);
  };
  return first.is_replaceable() && place(first.path()) == place(second.path());
}

}  // namespace

std::ostream& text_stream(const report::Destination& destination) {
  return destination.is_standard_output() ? std::cerr : std::cout;
}

// A launcher gives its ranks a terminal of its own, wherever the output then goes.
report::TerminalStyle style_for(const std::ostream& text, bool is_launched) {
  const auto variable = [](const char* name) {
    const char* value = std::getenv(name);
    return std::string(value == nullptr ? "" : value);
  };
  const int descriptor = &text == &std::cerr ? STDERR_FILENO : STDOUT_FILENO;
  const bool capable = !is_launched && variable("TERM") != "dumb";
  return {.colour = capable && isatty(descriptor) == 1 && variable("NO_COLOR").empty(),
          .interactive = capable && isatty(STDERR_FILENO) == 1};
}

ExitStatus save_result(const report::Destination& destination, const std::string& text,
                       ExitStatus status) {
  try {
    destination.write(text);
    return status;
  } catch (const ResourceError& error) {
    std::cerr << report::paragraph("optbench: ", error.what());
    return graver(status, ExitStatus::no_verdict);
  }
}

report::GateLimits limits_of(const GateArguments& arguments) {
  const std::string& text = arguments.max_slowdown;
  const bool has_sign = text.ends_with('%');
  const double value = parse_real(text.substr(0, text.size() - (has_sign ? 1 : 0))).value_or(-1);
  // A bare 0.5 or 1 could be meant either way.
  if (!(value >= 0 && std::isfinite(value)) || (!has_sign && value >= 0.5 && value <= 1))
    throw InputError(
        fmt::format("--max-slowdown: {} is not a share such as 5% or 0.05", quote(text)));
  return {has_sign || value > 1 ? value / 100 : value, arguments.allow_bit_changes};
}

Outputs::Outputs(const OutputArguments& arguments, std::vector<fs::path> inputs)
    : inputs_(std::move(inputs)), limits_(limits_of(arguments.gate)) {
  if (arguments.baseline) {
    baseline_.emplace(report::read_document(*arguments.baseline), *arguments.baseline);
    inputs_.emplace_back(*arguments.baseline);
  }
  if (arguments.json)
    add("--json", *arguments.json,
        [](const report::SavedReport& saved) { return report::report_text(saved.document()); });
  if (arguments.junit) add("--junit", *arguments.junit, &report::junit_xml);
  if (arguments.html) add("--html", *arguments.html, &report::html_page);
  if (arguments.csv) add("--csv", *arguments.csv, &report::csv_table);
}

void Outputs::add(const std::string& flag, const std::string& name, Render render) {
  report::Destination destination(name, inputs_, flag);
  for (const File& other : files_) {
    if (is_one_place(destination, other.destination))
      throw InputError(fmt::format("{} needs a place of its own: {} has {}", flag, other.flag,
                                   quote(other.name)));
  }
  files_.push_back({flag, name, std::move(destination), std::move(render)});
}

std::ostream& Outputs::text() const {
  const auto takes_it = [](const File& file) { return file.destination.is_standard_output(); };
  return std::ranges::any_of(files_, takes_it) ? std::cerr : std::cout;
}

bool Outputs::write(const File& file, const report::SavedReport& report) {
  const std::string content = file.render(report);
  const bool is_written =
      save_result(file.destination, content, ExitStatus::passed) == ExitStatus::passed;
  if (file.flag != "--json" || !file.destination.is_replaceable()) return is_written;
  if (is_written) {
    report::set_journal_aside(file.destination.path());
  } else if (std::error_code ignored;
             fs::exists(report::journal_of(file.destination.path()), ignored)) {
    std::cerr << report::paragraph(
        "optbench: ", "once there is room, --resume takes up the cases in its journal");
  }
  return is_written;
}

ExitStatus Outputs::deliver(report::Document document, bool is_launched) {
  auto status = static_cast<ExitStatus>(document.at("exit_status").get<int>());
  // The files come first, since a reader that has stalled would hold up the text.
  std::string words;
  if (baseline_) {
    const report::Comparison comparison =
        compare_reports(*baseline_, report::SavedReport(document, "this run"), limits_);
    words = "\n" + report::comparison_text(comparison, style_for(text(), is_launched).colour);
    if (comparison.exit_status() == ExitStatus::passed && status != ExitStatus::passed)
      words += fmt::format("The exit status is {} all the same, for the verdict above.\n",
                           static_cast<int>(status));
    status = graver(status, comparison.exit_status());
    document["comparison"] = comparison_json(comparison);
    document["exit_status"] = static_cast<int>(status);
  }
  const report::SavedReport report(std::move(document), "this run");
  for (const File& file : files_) {
    const bool is_written = write(file, report);
    if (file.flag == "--json") has_saved_report_ = is_written;
    if (!is_written) status = graver(status, ExitStatus::no_verdict);
    if (is_written && !file.destination.is_standard_output())
      words += "Report: " + printable(file.name) + "\n";
  }
  text() << words << std::flush;
  return unless_output_was_lost(status);
}

}  // namespace optbench::cli
