// Where a report goes, in each of its formats, and the gate that it passes on its way.
#pragma once

#include <ostream>

#include "lib/report/destination.h"
#include "lib/report/gate/comparison.h"
#include "lib/report/terminal/terminal.h"
#include "tools/optbench/commands.h"

namespace optbench::cli {

// Standard output, or standard error if the report goes to standard output.
std::ostream& text_stream(const report::Destination& destination);

report::TerminalStyle style_for(const std::ostream& text, bool is_launched = false);

// Writes a command's result to its file. A file that cannot be written is reported, and turns a
// `status` of passed into no verdict.
run::ExitStatus save_result(const report::Destination& destination, const std::string& text,
                            run::ExitStatus status);

// Parses --max-slowdown. Throws InputError.
report::GateLimits limits_of(const GateArguments& arguments);

class Outputs {
 public:
  using Render = std::function<std::string(const report::SavedReport&)>;

  // Throws InputError now, rather than after a run, for a file that cannot be read or written.
  Outputs(const OutputArguments& arguments, std::vector<std::filesystem::path> inputs);

  // Adds an output file, which `flag` asked for. Throws as the constructor does.
  void add(const std::string& flag, const std::string& name, Render render);
  // Where the JSON report goes. The arguments must have named one.
  const report::Destination& destination() const { return files_.front().destination; }
  // Standard output, or standard error if one of the files goes to standard output.
  std::ostream& text() const;

  // Compares the report with any baseline, writes every file, and returns the exit status.
  // `is_launched` says that an MPI launcher started this process.
  run::ExitStatus deliver(report::Document document, bool is_launched = false);
  bool has_saved_report() const { return has_saved_report_; }

 private:
  struct File {
    std::string flag;
    std::string name;
    report::Destination destination;
    Render render;
  };

  static bool write(const File& file, const report::SavedReport& report);

  std::vector<std::filesystem::path> inputs_;
  std::optional<report::SavedReport> baseline_;
  report::GateLimits limits_;
  std::vector<File> files_;
  bool has_saved_report_ = false;
};

}  // namespace optbench::cli
