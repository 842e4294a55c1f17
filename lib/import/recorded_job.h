// A trace or a checkpoint as a recipe: the settings that were in force, whatever program set them.
#pragma once

#include <filesystem>
#include <string>

#include "lib/import/draft.h"

namespace optbench::importer {

// Whether the place is a folder, or a file with a checkpoint's extension.
bool is_recorded_job(const std::filesystem::path& place);

// Drafts the job's settings, and returns what the place is, as "a trace". `python` is the
// interpreter that reads a PyTorch checkpoint. Throws InputError.
std::string draft_from_recorded_job(const std::filesystem::path& place, const std::string& python,
                                    Draft& draft);

}  // namespace optbench::importer
