#include "lib/verify/bounds/term_visibility.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "lib/verify/job_faults.h"

namespace optbench::verify {

void TermVisibility::begin_step(const RunLayout& layout, const StepHeader& header) {
  std::vector<std::vector<std::string>> members(header.groups.size());
  for (const subject::TensorRecord& tensor : layout.tensors)
    members[tensor.group].push_back(tensor.name);
  current_.assign(members.size(), nullptr);
  for (size_t index = 0; index < layout.tensors.size(); ++index) {
    const size_t number = layout.tensors[index].group;
    if (!header.updates(index) || layout.tensors[index].length == 0) continue;
    Group& group = *(current_[number] = &groups_[members[number].front()]);
    if (group.name.empty())
      group.name = fmt::format("group {}, with {}", number, tensors_in_words(members[number]));
    const Hyperparameters& values = header.groups[number];
    group.decay.is_asked = group.decay.is_asked || values.weight_decay > 0;
    group.eps.is_asked = group.eps.is_asked || rule_of(values).value_of("eps", values) > 0;
  }
}

void TermVisibility::prepare(const StepSlice& slice, ThreadTally& tally) {
  const std::lock_guard lock(mutex_);
  const Group& group = *current_[slice.tensor->group];
  tally.decay_seen = group.decay.is_seen || !group.decay.is_asked;
  tally.eps_seen = group.eps.is_seen || !group.eps.is_asked;
}

void TermVisibility::take(const StepSlice& slice, const ThreadTally& tally) {
  const std::lock_guard lock(mutex_);
  Group& group = *current_[slice.tensor->group];
  group.decay.is_seen = group.decay.is_seen || (group.decay.is_asked && tally.decay_seen);
  group.eps.is_seen = group.eps.is_seen || (group.eps.is_asked && tally.eps_seen);
}

void TermVisibility::add_to(Findings& findings) const {
  const auto unseen = [&](Term Group::*term) {
    std::vector<std::string_view> names;
    for (const auto& entry : groups_) {
      const Term& its = entry.second.*term;
      if (its.is_asked && !its.is_seen) names.push_back(entry.second.name);
    }
    return fmt::format("{}", fmt::join(names, "; and in "));
  };
  if (const std::string names = unseen(&Group::decay); !names.empty())
    findings.add(not_verified("weight decay", "it is below the step bound in " + names));
  if (const std::string names = unseen(&Group::eps); !names.empty())
    findings.add({"eps", "it is below the step bound in " + names});
}

}  // namespace optbench::verify
