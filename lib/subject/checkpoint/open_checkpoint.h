// Tells checkpoints from traces, and opens each with the reader of its kind.
#pragma once

#include <memory>

#include "lib/step/checkpoint/checkpoint.h"

namespace optbench::subject {

// Whether the place is to be read as a checkpoint and not as a trace. It opens no pickle.
bool is_checkpoint(const std::filesystem::path& place);

// Reads optbench's own checkpoints itself, and any other through the interpreter `python`. Throws
// InputError for a file that is truncated or foreign, or if PyTorch is missing.
std::unique_ptr<Checkpoint> open_checkpoint(const std::filesystem::path& place,
                                            const std::string& python);

}  // namespace optbench::subject
