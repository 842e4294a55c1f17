// Has transformers build a config.json's model, in a child that runs tools/python/optbench/models.
#pragma once

#include <string>

#include "lib/workload/model.h"

namespace optbench::subject {

// The interpreter `python` starts at the builder's first use, and ends with the builder.
workload::ModelBuilder model_builder(const std::string& python);

}  // namespace optbench::subject
