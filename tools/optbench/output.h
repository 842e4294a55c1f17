// Where a report goes, in each of its formats, and the gate that it passes on its way.
#pragma once

#include <ostream>

#include "lib/report/destination.h"
#include "lib/report/gate/comparison.h"
#include "lib/report/terminal/terminal.h"
#include "tools/optbench/commands.h"

namespace optbench::cli {

// Standard output, unless the report goes there.
std::ostream& text_stream(const report::Destination& destination);

report::TerminalStyle style_for(const std::ostream& text, bool is_launched);

// Writes a command's result to its file. A file that cannot be written is reported, and turns a
// `status` of passed into no verdict.
suite::ExitStatus save_result(const report::Destination& destination, const std::string& text,
                              suite::ExitStatus status);

// Throws InputError.
report::GateLimits limits_of(const GateArguments& arguments);

class Outputs {
 public:
  using Render = std::function<std::string(const report::SavedReport&)>;

  // Throws InputError now, rather than after a run, for a file that cannot be read or written.
  Outputs(const OutputArguments& arguments, std::vector<std::filesystem::path> inputs);

  // One more file, by its flag. It throws as the constructor does.
  void add(const std::string& flag, const std::string& name, Render render);
  // The JSON report's. There must be one.
  const report::Destination& destination() const { return files_.front().destination; }
  std::ostream& text() const;

  // Compares it with any baseline, and writes every file. Gives the exit status.
  suite::ExitStatus deliver(report::Document document, bool is_launched = false);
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
