#pragma once

#include <memory>
#include <string>

#include "lib/backend/backend.h"
#include "lib/suite/case_config.h"

namespace optbench::run {

bool wants_gpu(const suite::CaseConfig& config);

// Sets this thread's CUDA device, so that the ranks of a host take its visible GPUs in turn.
void choose_gpu(int index_on_host);

// Throws ResourceError if the case asks for a back end that is missing.
std::shared_ptr<backend::Backend> make_backend(const suite::CaseConfig& config);

// Why `--backend auto` will not use this machine's GPU. Empty if it will, or if there is none.
std::string unused_gpu_note();

}  // namespace optbench::run
