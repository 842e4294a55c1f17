// Notices when what a command prints is lost, as on a full disk.
#pragma once

#include "lib/run/case_result.h"

namespace optbench::cli {

// Call this before any file is opened. From then on, std::cout remembers why a write failed.
void watch_standard_output();

// Turns a pass into no verdict if a write to standard output has failed, and says why once. A
// reader that stopped early, such as head, chose not to see the rest, so that is no loss.
run::ExitStatus unless_output_was_lost(run::ExitStatus status);

}  // namespace optbench::cli
