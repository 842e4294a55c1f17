// Collectives on small values in host memory.
#pragma once

#include <algorithm>
#include <functional>
#include <optional>
#include <string>
#include <type_traits>
#include <vector>

#include "lib/comm/communicator.h"

namespace optbench::comm {

// gather_values, gather_lists and gather_texts give every rank all ranks' values, in rank order.
template <class T>
std::vector<T> gather_values(Communicator& group, std::string_view what, const T& own) {
  static_assert(std::is_trivially_copyable_v<T>);
  std::vector<T> all(static_cast<size_t>(group.size()), own);
  group.host().all_gather(what, all.data(), sizeof(T));
  return all;
}

// A List is a vector or a string.
template <class List>
std::vector<List> gather_lists(Communicator& group, std::string_view what, const List& own) {
  using T = typename List::value_type;
  static_assert(std::is_trivially_copyable_v<T>);
  const std::vector<size_t> lengths = gather_values(group, what, own.size());
  const size_t longest = *std::max_element(lengths.begin(), lengths.end());
  std::vector<List> lists(lengths.size());
  if (longest == 0) return lists;
  std::vector<T> padded(longest * lengths.size());
  std::copy(own.begin(), own.end(), padded.data() + longest * static_cast<size_t>(group.rank()));
  group.host().all_gather(what, padded.data(), longest * sizeof(T));
  for (size_t rank = 0; rank < lists.size(); ++rank)
    lists[rank].assign(padded.data() + longest * rank,
                       padded.data() + longest * rank + lengths[rank]);
  return lists;
}

inline std::vector<std::string> gather_texts(Communicator& group, std::string_view what,
                                             const std::string& own) {
  return gather_lists(group, what, own);
}

// Like gather_texts, but only rank 0 receives the texts.
std::vector<std::string> gather_at_first(Communicator& group, std::string_view what,
                                         std::string own);

// The first rank whose text differs from rank 0's, if any. All ranks get the same answer.
std::optional<int> first_to_differ(Communicator& group, std::string_view what,
                                   const std::string& own);

// A barrier: returns once every rank has called it.
void wait_for_all(Communicator& group, std::string_view what);

// Runs `work`, which must make no collective call. If it throws InputError or ResourceError on any
// rank, all ranks throw the lowest such rank's error, so that the group can be used again.
void all_or_none(Communicator& group, std::string_view what, const std::function<void()>& work);

}  // namespace optbench::comm
