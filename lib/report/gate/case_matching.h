// Which case of one report stands for which of another.
#pragma once

#include "lib/report/saved_report.h"

namespace optbench::report {

// A case id without its back end, instruction set and threads, none of which should change a bit.
std::string without_device(const std::string& id);

// For each of the baseline's cases, the fresh case with the same id; or else the only unclaimed one
// that differs just in its device; or else null.
std::vector<const run::CaseResult*> partners_of(const SavedReport& baseline,
                                                const SavedReport& fresh);

// The ids that other shards have, without their devices.
std::set<std::string> others_of(const SavedReport& report);

}  // namespace optbench::report
