// Starts a job so that every Python process in it loads the recorder.
#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "tools/optbench/watch/job_signals.h"

namespace optbench::cli {

// What the recorder is told, in the variable OPTBENCH_WATCH.
struct RecorderSettings {
  std::filesystem::path folder;
  std::optional<std::string> steps;
  std::vector<std::string> variants;
  int64_t watch = 0;
  std::optional<uint64_t> matrix_elements;
};

// The folder of the Python package's sitecustomize.py. Throws ResourceError if it is not there, or
// cannot be named in PYTHONPATH.
std::filesystem::path startup_folder();

// Returns the job's process id. With `yields_output`, its standard output goes to standard error.
// Throws InputError if the command cannot be started.
pid_t start_job(const std::vector<std::string>& command, const RecorderSettings& settings,
                bool yields_output, const JobSignals& signals);

// As "exited with status 1" or "was ended by SIGKILL"; empty for a wait status of success.
std::string failure_in_words(int status);

}  // namespace optbench::cli
