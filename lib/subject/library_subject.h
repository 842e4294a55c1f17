#pragma once

#include <memory>
#include <vector>

#include "lib/backend/backend.h"
#include "lib/core/grouping_rules.h"
#include "lib/optim/distributed/rank_cost.h"
#include "lib/optim/options.h"
#include "lib/subject/subject.h"

namespace optbench::subject {

// What the library is told of a tensor, beyond its TensorRecord.
struct TensorRole {
  Shape shape;  // the shape that the grouping rules see
  bool is_embedding_or_output = false;
  size_t member = 0;
  std::optional<MatrixLayout> matrices = std::nullopt;  // before any blockwise cut
  bool keeps_fp32_state = false;
};

// The library gets rules and not finished groups, so that its own grouping is checked too.
struct LibrarySetup {
  std::vector<ParamGroup> members;  // each member's base group; more than one makes a chain
  std::vector<TensorRole> roles;
  GroupingRules rules;
  optim::Options options;
  int view_offset = 0;  // elements by which every parameter and gradient misses its alignment
  bool set_to_none = true;
  bool resumes_from_file = true;  // false: from a state dict
};

// Makes optbench::optim a subject, with the parameters and gradients that a trainer would own.
std::unique_ptr<Subject> make_library_subject(std::shared_ptr<backend::Backend> backend,
                                              const RunLayout& layout, LibrarySetup setup);

// Adds to `cost` the bytes that the library subject allocates on its back end for one tensor.
void add_library_bytes(const Storage& storage, const Shape& shape, int view_offset,
                       optim::RankCost& cost);
// The scratch memory of its staged rules.
size_t library_scratch_bytes(const std::vector<TensorRecord>& tensors, const LibrarySetup& setup);

}  // namespace optbench::subject
