// The least that a step must move between memory and the processor, for its formats. Scales, which
// are at most 3% of it, are left out.
#pragma once

#include <compare>
#include <cstdint>
#include <map>
#include <vector>

#include "lib/core/precision.h"

namespace optbench::bench {

enum class Access : uint8_t { read, update, write };

// One array that a step reads, writes or both.
struct Stream {
  int bytes;  // for each element
  Access access;

  auto operator<=>(const Stream&) const = default;  // NOLINT(modernize-use-nullptr): no pointer
};

// Arrays that are walked side by side.
using Pass = std::vector<Stream>;

struct Traffic {
  std::map<Pass, int64_t> elements;  // how many elements take each kind of pass

  // With `update_measures_cast`, the update finds an fp32 master's maximum, so that a tensorwise
  // FP8 cast needs no pass for that.
  void add_tensor(const Storage& storage, int64_t length, bool has_norm,
                  bool update_measures_cast = false);
  void add(const Traffic& other);
  double bytes() const;
  // The bytes that the arrays of the largest pass occupy.
  double footprint() const;
};

}  // namespace optbench::bench
