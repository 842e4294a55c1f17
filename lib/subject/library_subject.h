#pragma once

#include <memory>
#include <vector>

#include "lib/backend/backend.h"
#include "lib/optim/optimizer.h"
#include "lib/subject/subject.h"

namespace optbench::subject {

struct LibrarySetup {
  std::vector<Hyperparameters> groups;
  optim::Options options;
  int view_offset = 0;  // elements by which every parameter and gradient misses its alignment
};

// optbench::optim, with the parameters and gradients that a trainer would own.
std::unique_ptr<Subject> make_library_subject(std::shared_ptr<backend::Backend> backend,
                                              const RunLayout& layout, LibrarySetup setup);

// What that allocates on its back end for one tensor.
size_t library_subject_bytes(const Precision& precision, int64_t length, int view_offset);

}  // namespace optbench::subject
