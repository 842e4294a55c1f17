#include "lib/subject/digest.h"

#include <fmt/format.h>

#define XXH_INLINE_ALL
#include <xxhash.h>

#include <algorithm>
#include <bit>
#include <cmath>

namespace optbench::subject {

std::string state_digest(const Subject& subject, const RunLayout& layout) {
  constexpr int64_t kPiece = 1 << 15;
  constexpr auto kOneNan = std::bit_cast<float>(0x7FC00000);
  XXH3_state_t hash{};
  XXH3_128bits_reset(&hash);
  std::vector<float> values;
  for (size_t index = 0; index < layout.tensors.size(); ++index) {
    const TensorRecord& tensor = layout.tensors[index];
    for (const Slot slot : kSlots) {
      for (int64_t begin = 0; tensor.storage.has(slot) && begin < tensor.length; begin += kPiece) {
        values.resize(static_cast<size_t>(std::min(kPiece, tensor.length - begin)));
        subject.read_state(index, slot, begin, values);
        for (float& value : values) value = std::isnan(value) ? kOneNan : value;
        XXH3_128bits_update(&hash, values.data(), values.size() * sizeof(float));
      }
    }
  }
  const XXH128_hash_t digest = XXH3_128bits_digest(&hash);
  return fmt::format("{:016x}{:016x}", digest.high64, digest.low64);
}

}  // namespace optbench::subject
