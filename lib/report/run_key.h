// What must be the same for one run's results to stand for another's.
#pragma once

#include <string>

#include "lib/report/environment.h"
#include "lib/suite/selection.h"

namespace optbench::report {

// A hash of this program and its optimizer library.
const std::string& build_key();

// A hash of that, the machine, the cases, the files that they read, and `options`.
std::string run_key(const Environment& environment, const suite::Selection& selection,
                    const std::string& options);

}  // namespace optbench::report
