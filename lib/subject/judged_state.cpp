#include "lib/subject/judged_state.h"

#include <algorithm>

namespace optbench::subject {

JudgedState::JudgedState(const RunLayout& layout, const Holdings& holdings,
                         const RankSubject& subject)
    : layout_(layout), holdings_(holdings), subject_(subject) {
  refresh();
}

void JudgedState::refresh() {
  for (size_t tensor = 0; tensor < layout_.tensors.size(); ++tensor) {
    if (!holdings_.judge_of_whole(tensor)) continue;
    join(tensor, std::nullopt);
    for (const Slot slot : kSlots) {
      if (layout_.tensors[tensor].storage.has(slot)) join(tensor, slot);
    }
  }
}

void JudgedState::join(size_t tensor, std::optional<Slot> slot) {
  const int judge = holdings_.judge_of_whole(tensor).value();
  const int64_t length = element_count(layout_.tensors[tensor].shape);
  std::span<float> whole;
  if (judge == layout_.peers->rank()) {
    std::vector<float>& values = slot ? joined_[tensor].state[*slot] : joined_[tensor].gradient;
    values.resize(static_cast<size_t>(length));
    whole = values;
  }
  gather_logical(*layout_.peers, holdings_.pieces(tensor), judge, {0, length}, whole,
                 [&](int64_t begin, std::span<float> values) {
                   slot ? subject_.read_state(tensor, *slot, begin, values)
                        : subject_.read_gradient(tensor, begin, values);
                 });
}

void JudgedState::read_state(size_t tensor, Slot slot, int64_t begin,
                             std::span<float> values) const {
  const auto copy = joined_.find(tensor);
  if (copy == joined_.end()) return subject_.read_state(tensor, slot, begin, values);
  std::copy_n(copy->second.state[slot].begin() + begin, values.size(), values.begin());
}

void JudgedState::read_gradient(size_t tensor, int64_t begin, std::span<float> values) const {
  const auto copy = joined_.find(tensor);
  if (copy == joined_.end()) return subject_.read_gradient(tensor, begin, values);
  std::copy_n(copy->second.gradient.begin() + begin, values.size(), values.begin());
}

}  // namespace optbench::subject
