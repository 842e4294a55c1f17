// The `math` and `storage` declarations, which traces and child processes both make.
#pragma once

#include "lib/core/io/json.h"
#include "lib/step/step.h"

namespace optbench::subject {

// Throws InputError for an unknown name.
DType dtype_named(const std::string& name);

// The format that an entry of `storage` declares. `saved` is the dtype that its values come in.
// Throws InputError or Json::exception.
SlotFormat declared_format(DType saved, const Json& entry);
// Gives the tensor's slot that format.
void declare_slot(Slot slot, DType saved, const Json& entry, TensorRecord& tensor);

}  // namespace optbench::subject
