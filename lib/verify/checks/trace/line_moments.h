// A sample shows only some rows and columns of a moment that is kept by those. The file holds all.
#pragma once

#include <optional>

#include "lib/step/trace/trace_file.h"
#include "lib/verify/findings.h"

namespace optbench::verify {

// The first of a tensor's rows or columns whose moment is beyond its step bound, if one is.
// `tensor` is the file's tensor at `index`, with its means.
std::optional<Failure> wrong_line_moment(const subject::TraceFile& file, size_t index,
                                         const subject::TensorRecord& tensor);

}  // namespace optbench::verify
