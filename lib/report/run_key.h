// What must be the same for one run's results to stand for another's.
#pragma once

#include <string>

#include "lib/report/document.h"
#include "lib/suite/selection.h"

namespace optbench::report {

// A hash of this program and its optimizer library.
const std::string& build_key();

// A hash that all shards of a sweep share, wherever they run: of the sweep's ids, whether it is
// timed, and the files that it reads.
std::string sweep_key(const suite::Selection& selection, bool is_timed);

// A hash of the build and what it may load, the machine, the cases, the files that they read, and
// `options`.
std::string run_key(const Document& environment, const suite::Selection& selection,
                    const std::string& options);

}  // namespace optbench::report
