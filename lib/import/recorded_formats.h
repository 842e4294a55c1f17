// The formats in which a trace or a checkpoint shows that its job kept its state.
#pragma once

#include "lib/step/checkpoint/checkpoint.h"
#include "lib/suite/axes/axis.h"

namespace optbench::importer {

// `holder` has the tensor's weight, or is null.
Storage saved_storage(const subject::SavedTensor& tensor, const subject::SavedTensor* holder,
                      Algorithm rule);

// The values of the format axes that come nearest to a storage.
suite::AxisValues formats_of(const Storage& storage);

}  // namespace optbench::importer
