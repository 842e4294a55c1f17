#include "lib/core/slot.h"

#include <fmt/format.h>

#include "lib/core/errors.h"
#include "lib/core/text.h"

namespace optbench {

std::string_view name_of(Slot slot) {
#define OPTBENCH_NAME(name) #name,
  static constexpr PerSlot<std::string_view> kNames{
      {"param", "master", OPTBENCH_MOMENTS(OPTBENCH_NAME)}};
#undef OPTBENCH_NAME
  return kNames[slot];
}

Slot slot_named(const std::string& name) {
  std::vector<std::string> names;
  for (const Slot slot : kSlots) {
    if (names.emplace_back(name_of(slot)) == name) return slot;
  }
  throw InputError(fmt::format("unknown slot {}; {}", quote(name), suggest(name, names)));
}

}  // namespace optbench
