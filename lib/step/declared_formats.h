// The `math` and `storage` declarations, which traces and child processes both make.
#pragma once

#include "lib/core/io/json.h"
#include "lib/step/step.h"

namespace optbench::subject {

// Throws InputError for an unknown name.
DType dtype_named(const std::string& name);

// Sets the slot's format from an entry of `storage`. `saved` is the dtype that its values come in.
// Throws InputError or Json::exception.
void declare_slot(Slot slot, DType saved, const Json& entry, TensorRecord& tensor);

}  // namespace optbench::subject
