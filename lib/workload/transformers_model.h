// A model as transformers builds it. tools/python/optbench/models/description.py describes it.
#pragma once

#include "lib/core/io/json.h"
#include "lib/workload/parallel_roles.h"

namespace optbench::workload {

// What the model's class and its plans for tp and ep say of one tensor.
struct DeclaredRole {
  ParallelRole parallel;
  int64_t heads = 0;  // the attention heads along the dimension that tp cuts; 0 if it has none
  bool is_lookup_table = false;
  bool is_embedding_or_output = false;
  std::string unknown_style;  // the tp plan's word for the tensor, if optbench does not know it
};

// A tensor that stacks the experts becomes one tensor for each, since ep deals out whole tensors.
// Throws InputError if the model is past the limits.
Model described_model(const Json& description);

}  // namespace optbench::workload
