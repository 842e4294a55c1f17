// Names what a conversion did to each array that it did not keep.
#pragma once

#include "lib/verify/checkpoint/pairing.h"

namespace optbench::verify {

// `comparisons` has one entry for each of the pairing's arrays.
void name_differences(subject::Checkpoint& first, subject::Checkpoint& second,
                      const Pairing& pairing, std::span<const ArrayComparison> comparisons,
                      ArrayPrints& prints, CheckpointDifference& found);

// Whether the arrays differ by no more than a rounding of one to the other's dtype.
bool is_kept_or_rounded(const ArrayComparison& comparison);

}  // namespace optbench::verify
