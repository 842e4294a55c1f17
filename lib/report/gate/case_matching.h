// Which case of one report stands for which of another.
#pragma once

#include "lib/report/saved_report.h"

namespace optbench::report {

// The same case on another device, or with other threads, should still give the same bits.
std::string without_device(const std::string& id);

// For each of the baseline's cases: the one with its id, or else the only one left that is like it;
// or null.
std::vector<const suite::CaseResult*> partners_of(const SavedReport& baseline,
                                                  const SavedReport& fresh);

// The ids that other shards have, without their devices.
std::set<std::string> others_of(const SavedReport& report);

}  // namespace optbench::report
