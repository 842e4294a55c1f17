#include "lib/subject/digest.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include "lib/core/hasher.h"

namespace optbench::subject {

std::string state_digest(const StateReader& subject, const RunLayout& layout) {
  constexpr int64_t kPiece = 1 << 15;
  constexpr auto kOneNan = std::bit_cast<float>(0x7FC00000);
  Hasher hash;
  std::vector<float> values;
  for (size_t index = 0; index < layout.tensors.size(); ++index) {
    const TensorRecord& tensor = layout.tensors[index];
    const int64_t length = element_count(tensor.shape);
    for (const Slot slot : kSlots) {
      for (int64_t begin = 0; tensor.storage.has(slot) && begin < length; begin += kPiece) {
        values.resize(static_cast<size_t>(std::min(kPiece, length - begin)));
        subject.read_state(index, slot, begin, values);
        for (float& value : values) value = std::isnan(value) ? kOneNan : value;
        hash.add(std::as_bytes(std::span(values)));
      }
    }
  }
  return hash.hex();
}

}  // namespace optbench::subject
