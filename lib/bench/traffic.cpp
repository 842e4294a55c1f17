#include "lib/bench/traffic.h"

#include <algorithm>

namespace optbench::bench {

void Traffic::add_tensor(const Storage& storage, int64_t length, bool has_norm,
                         bool update_measures_cast) {
  if (length == 0) return;
  const auto bytes_of = [&](Slot slot) {
    return static_cast<int>(storage.format(slot).code_bytes(1));
  };
  const Stream gradient{static_cast<int>(byte_size(storage.grad, 1)), Access::read};
  const bool has_whole_master = storage.has(Slot::master) && !storage.format(Slot::master).split;
  Pass update{gradient};
  Pass measure{gradient};
  for (const Slot slot : kSlots) {
    if (!storage.has(slot) || storage.is_factored(slot) ||
        (slot == Slot::param && storage.has_fp8_param()))
      continue;
    update.push_back(
        {bytes_of(slot), slot == Slot::param && has_whole_master ? Access::write : Access::update});
    // A new scale needs the new maximum first, and a new weight needs every moment.
    if (storage.format(slot).scaled ||
        (slot != Slot::param && has_whole_master && storage.format(Slot::master).scaled))
      measure.push_back({bytes_of(slot), Access::read});
  }
  if (has_norm) elements[{gradient}] += length;
  if (storage.has_tensor_scale()) elements[measure] += length;
  elements[update] += length;
  if (!storage.has_fp8_param()) return;
  const Stream master{bytes_of(Slot::master), Access::read};
  const bool is_measured = update_measures_cast && !storage.format(Slot::master).scaled;
  if (storage.fp8.scaling == Fp8Scaling::tensorwise && !is_measured) elements[{master}] += length;
  elements[{master, {1, Access::write}}] += length;
}

void Traffic::add(const Traffic& other) {
  for (const auto& [pass, count] : other.elements) elements[pass] += count;
}

double Traffic::bytes() const {
  double total = 0;
  for (const auto& [pass, count] : elements) {
    for (const Stream& stream : pass)
      total +=
          static_cast<double>(count) * stream.bytes * (stream.access == Access::update ? 2 : 1);
  }
  return total;
}

double Traffic::footprint() const {
  double largest = 0;
  for (const auto& [pass, count] : elements) {
    int bytes = 0;
    for (const Stream& stream : pass) bytes += stream.bytes;
    largest = std::max(largest, static_cast<double>(count) * bytes);
  }
  return largest;
}

}  // namespace optbench::bench
