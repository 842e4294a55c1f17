// Tells checkpoints from traces, and opens each with the reader of its kind.
#pragma once

#include <memory>

#include "lib/subject/checkpoint/python_checkpoint.h"

namespace optbench::subject {

// Whether the place is to be read as a checkpoint and not as a trace. It opens no pickle.
bool is_checkpoint(const std::filesystem::path& place);

// The files in the place that a checkpoint may consist of, by their names alone.
std::vector<std::filesystem::path> checkpoint_files(const std::filesystem::path& place);

// Reads optbench's own checkpoints itself, and any other through the reader. Throws InputError for
// a file that is truncated or foreign, or if PyTorch is missing.
std::unique_ptr<Checkpoint> open_checkpoint(const std::filesystem::path& place,
                                            PythonReader& reader);

// For a single checkpoint. `python` is the interpreter.
inline std::unique_ptr<Checkpoint> open_checkpoint(const std::filesystem::path& place,
                                                   const std::string& python) {
  PythonReader reader(python);
  return open_checkpoint(place, reader);
}

}  // namespace optbench::subject
