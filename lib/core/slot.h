// The arrays that an optimizer may keep for a tensor.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>

#include "generated/rule_names.h"

namespace optbench {

// The parameter, its master, and then every moment that a rule's spec names, such as exp_avg.
enum class Slot : uint8_t { param, master, OPTBENCH_MOMENTS(OPTBENCH_ENUMERATOR) };

#define OPTBENCH_SLOT(name) Slot::name,
inline constexpr std::array kSlots{Slot::param, Slot::master, OPTBENCH_MOMENTS(OPTBENCH_SLOT)};
inline constexpr std::array kMoments{OPTBENCH_MOMENTS(OPTBENCH_SLOT)};

template <class T>
struct PerSlot {
  std::array<T, kSlots.size()> items{};
  T& operator[](Slot slot) { return items[static_cast<size_t>(slot)]; }
  const T& operator[](Slot slot) const { return items[static_cast<size_t>(slot)]; }
  bool operator==(const PerSlot&) const = default;
};

// One item for each moment of one rule, in the order of its spec.
template <class T>
using PerMoment = std::array<T, OPTBENCH_MOST_MOMENTS>;

inline bool is_weight(Slot slot) { return slot == Slot::param || slot == Slot::master; }

std::string_view name_of(Slot slot);
// Throws InputError, with the choices.
Slot slot_named(const std::string& name);

}  // namespace optbench
