#include "lib/comm/host_values.h"

#include <fmt/format.h>

#include "lib/core/errors.h"

namespace optbench::comm {

std::vector<std::string> gather_at_first(Communicator& group, std::string_view what,
                                         std::string own) {
  const std::vector<size_t> lengths = gather_values(group, what, own.size());
  std::vector<std::string> texts(group.rank() == 0 ? lengths.size() : 0);
  std::vector<Message> receives;
  for (size_t rank = 0; rank < texts.size(); ++rank) {
    texts[rank].resize(lengths[rank]);
    receives.push_back({static_cast<int>(rank), texts[rank].data(), lengths[rank]});
  }
  const Message send{0, own.data(), own.size()};
  group.host().exchange(what, {&send, 1}, receives);
  return texts;
}

std::optional<int> first_to_differ(Communicator& group, std::string_view what,
                                   const std::string& own) {
  const std::vector<std::string> texts = gather_texts(group, what, own);
  for (int rank = 1; rank < group.size(); ++rank) {
    if (texts[static_cast<size_t>(rank)] != texts.front()) return rank;
  }
  return std::nullopt;
}

void wait_for_all(Communicator& group, std::string_view what) { gather_values(group, what, 0); }

void all_or_none(Communicator& group, std::string_view what, const std::function<void()>& work) {
  constexpr char kInput = 'I';
  constexpr char kResource = 'R';
  std::string own;
  try {
    work();
  } catch (const InputError& error) {
    own = kInput + std::string(error.what());
  } catch (const ResourceError& error) {
    own = kResource + std::string(error.what());
  }
  const std::vector<std::string> all = gather_texts(group, what, own);
  const auto first =
      std::find_if(all.begin(), all.end(), [](const std::string& text) { return !text.empty(); });
  if (first == all.end()) return;
  std::string cause = first->substr(1);
  if (std::count(all.begin(), all.end(), *first) != std::ssize(all)) {
    const int rank = group.membership().world_ranks[static_cast<size_t>(first - all.begin())];
    cause = fmt::format("rank {}: {}", rank, cause);
  }
  if (first->front() == kInput) throw InputError(cause);
  throw ResourceError(cause);
}

}  // namespace optbench::comm
