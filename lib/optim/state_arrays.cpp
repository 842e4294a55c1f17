#include "lib/optim/state_arrays.h"

#include "lib/core/io/safetensors.h"

namespace optbench::optim {

size_t ArraySpec::bytes() const { return element_bytes(dtype) * static_cast<size_t>(length); }

std::vector<ArraySpec> arrays_of(const Storage& storage, const Shape& shape, int64_t length) {
  using Content = ArraySpec::Content;
  std::vector<ArraySpec> arrays;
  for (const Slot slot : kSlots) {
    if (!storage.has(slot)) continue;
    const SlotFormat& format = storage.format(slot);
    const std::string key(name_of(slot));
    arrays.push_back({key, slot, Content::codes,
                      format.is_remainder() ? "I16" : safetensors_name(format.dtype),
                      stored_length(storage, slot, shape, length)});
    if (format.scaled)
      arrays.push_back({key + ".scales", slot, Content::scales, "F32", format.scale_count(length)});
  }
  if (storage.fp8.scaling == Fp8Scaling::delayed) {
    arrays.push_back({"param.scales", Slot::param, Content::scales, "F32", 1});
    arrays.push_back({"param.delayed", Slot::param, Content::delayed_state, "F32",
                      1 + storage.fp8.history_length});
  }
  return arrays;
}

void* address_of(const ManagedTensor& tensor, const ArraySpec& array) {
  using Content = ArraySpec::Content;
  if (array.content == Content::delayed_state)
    return tensor.cast ? tensor.cast->delayed_state : nullptr;
  if (array.slot == Slot::param)
    return array.content == Content::codes ? tensor.parameter.data
                                           : (tensor.cast ? tensor.cast->scales : nullptr);
  const kernels::StateArray& state = tensor.work.state[state_index(tensor.storage, array.slot)];
  return array.content == Content::codes ? state.codes : state.scales;
}

}  // namespace optbench::optim
