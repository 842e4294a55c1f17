// Where each rank sits in a layout, in Megatron's order: tp fastest, then cp, dp and pp. Experts
// see the same ranks as tp, ep, expert dp and pp, so ep does not multiply the world.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace optbench::comm {

inline constexpr int kMaxRanks = 1 << 17;

// A group is the ranks that differ only along the named axes. mp is tp x pp; expt_dp is expert dp.
enum class GroupKind : uint8_t { tp, cp, dp, pp, ep, dp_cp, mp, expt_dp, tp_ep_pp };

std::string_view name_of(GroupKind kind);

struct Mesh {
  int tp = 1;
  int cp = 1;
  int dp = 1;
  int pp = 1;
  int ep = 1;

  int world() const { return tp * cp * dp * pp; }
  int size(GroupKind kind) const;
  // A rank's position in its group, whose members are in ascending order.
  int index(GroupKind kind, int rank) const;
  // The lowest rank in the group that `rank` belongs to.
  int leader(GroupKind kind, int rank) const;
  std::vector<int> members(GroupKind kind, int rank) const;
  // Returns text such as "tp 2 x dp 4" or "one rank".
  std::string describe() const;

  bool operator==(const Mesh&) const = default;
};

// Throws InputError, naming the factor.
void validate(const Mesh& mesh);

}  // namespace optbench::comm
