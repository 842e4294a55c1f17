#pragma once

#include "lib/report/document.h"

namespace optbench::report {

// This build, on this machine, as a report's `environment` in docs/report.schema.json.
// `mpi` and `processes` are those of one process, for a job to replace.
Document current_environment();

}  // namespace optbench::report
