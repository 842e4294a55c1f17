// Failures of a kernel that ignores strides.
#pragma once

#include <string>

#include "lib/verify/diagnosis/evidence.h"

namespace optbench::verify {

// Names the mix of layouts that explains the specimen to within `limit` times its bound, if one
// does.
std::string mixed_layouts(const Specimen& specimen, double limit);

// To be added to a diagnosis that found nothing. Empty if the tensor is contiguous.
std::string layout_hint(const subject::TensorRecord& tensor);

}  // namespace optbench::verify
