#pragma once

#include <memory>
#include <string>

#include "lib/backend/backend.h"
#include "lib/suite/case_config.h"

namespace optbench::suite {

// Throws ResourceError if the case asks for a back end that is missing.
std::shared_ptr<backend::Backend> make_backend(const CaseConfig& config);

// Why `--backend auto` will not use this machine's GPU. Empty if it will, or if there is none.
std::string unused_gpu_note();

}  // namespace optbench::suite
