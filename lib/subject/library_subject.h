#pragma once

#include <memory>
#include <vector>

#include "lib/backend/backend.h"
#include "lib/core/grouping_rules.h"
#include "lib/optim/distributed/rank_cost.h"
#include "lib/optim/options.h"
#include "lib/subject/subject.h"

namespace optbench::subject {

// What the library is told of a tensor, beyond its record.
struct TensorRole {
  Shape shape;  // as the grouping rules see it
  bool is_embedding_or_output = false;
  size_t member = 0;
};

// The library does its own grouping, so that the harness's can check it.
struct LibrarySetup {
  std::vector<ParamGroup> members;  // the base group of each; more than one makes a chain
  std::vector<TensorRole> roles;
  GroupingRules rules;
  optim::Options options;
  int view_offset = 0;  // elements by which every parameter and gradient misses its alignment
  bool set_to_none = true;
  bool resumes_from_file = true;  // or from a state dict
};

// optbench::optim, with the parameters and gradients that a trainer would own.
std::unique_ptr<Subject> make_library_subject(std::shared_ptr<backend::Backend> backend,
                                              const RunLayout& layout, LibrarySetup setup);

// Adds what that allocates on its back end for one tensor.
void add_library_bytes(const Storage& storage, const Shape& shape, int view_offset,
                       optim::RankCost& cost);

}  // namespace optbench::subject
