#include "lib/comm/communicator.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>

#include "lib/comm/host_values.h"

namespace optbench::comm {

Membership Communicator::agree_on_split(const std::string& name, int color, int key) {
  struct SplitRequest {
    int color;
    int key;
    int rank;
  };
  std::vector<SplitRequest> requests =
      gather_values(*this, "the split into " + name, SplitRequest{color, key, rank()});
  std::erase_if(requests,
                [&](const SplitRequest& request) { return request.color != color || color < 0; });
  std::stable_sort(requests.begin(), requests.end(),
                   [](const SplitRequest& a, const SplitRequest& b) { return a.key < b.key; });
  Membership part{name, 0, {}};
  for (const SplitRequest& request : requests) {
    if (request.rank == rank()) part.rank = static_cast<int>(part.world_ranks.size());
    part.world_ranks.push_back(membership_.world_ranks[static_cast<size_t>(request.rank)]);
  }
  return part;
}

std::string Communicator::describe(std::string_view what) const {
  return fmt::format("{} over {}", what, membership_.name);
}

std::string blame(int rank, const std::string& cause) {
  return cause.starts_with("rank ") ? cause : fmt::format("rank {} failed: {}", rank, cause);
}

std::string rank_list(const std::vector<int>& ranks) {
  constexpr size_t kMostNamed = 8;
  const std::span<const int> named = std::span(ranks).first(std::min(ranks.size(), kMostNamed));
  return fmt::format(
      "rank{} {}{}", ranks.size() == 1 ? "" : "s", fmt::join(named, ", "),
      ranks.size() > kMostNamed ? fmt::format(" and {} more", ranks.size() - kMostNamed) : "");
}

}  // namespace optbench::comm
