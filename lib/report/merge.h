#pragma once

#include <deque>

#include "lib/report/saved_report.h"

namespace optbench::report {

// One report with the cases of all, and shards in their sweep's order. A missing shard makes it
// incomplete. Throws InputError for a shard or a case that comes twice.
Document merge_reports(const std::deque<SavedReport>& reports, bool strict);

// Adds to `merged` what the gates of the single reports found, so that a red report stays red.
void keep_comparisons(const std::deque<SavedReport>& reports, Document& merged);

// Only what `compare` reads, with a line for each case: a baseline that is fit to commit.
std::string brief_text(const Document& report);

}  // namespace optbench::report
