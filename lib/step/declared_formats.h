// The `math` and `storage` declarations, which traces and child processes both make.
#pragma once

#include "lib/core/io/json.h"
#include "lib/step/step.h"

namespace optbench::subject {

// These throw InputError or Json::exception.
DType dtype_named(const std::string& name);

// Sets the slot's format from an entry of `storage`. `saved` is the dtype that its values come in.
void declare_slot(Slot slot, DType saved, const Json& entry, TensorRecord& tensor);

}  // namespace optbench::subject
