#include "lib/import/draft.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <numeric>

#include "lib/core/text.h"

namespace optbench::importer {

void Draft::take(const std::string& axis, const std::function<MaybeText()>& derive) {
  DraftValue taken{axis, "", {}};
  settings.used_keys();
  try {
    const MaybeText text = derive();
    if (!text) return;
    taken.keys = settings.used_keys();
    taken.value = suite::find_axis(axis)->domain.canonical(*text);
  } catch (const Unresolved& problem) {
    taken.keys = settings.used_keys();
    taken.problem = problem;
  } catch (const InputError& error) {
    taken.problem.emplace(fmt::format(
        "{}: {}", printable(fmt::format("{}", fmt::join(taken.keys, ", "))), error.what()));
  }
  values.push_back(std::move(taken));
}

void Draft::take_field(const std::string& axis, const MaybeText& fallback,
                       const std::function<bool()>& applies) {
  settings.is_on(axis);  // so that its key counts as known even where it does not apply
  take(axis, [&]() -> MaybeText {
    if (applies && !applies()) return std::nullopt;
    settings.used_keys();  // forgets the keys that `applies` read
    const MaybeText text = settings.text(axis);
    return text ? text : fallback;
  });
}

void Draft::take_rule(const std::vector<std::string>& readable,
                      const std::function<std::string()>& derive) {
  take("optimizer", derive);
  DraftValue& taken = values.back();
  if (taken.problem || std::ranges::count(readable, taken.value) > 0) return;
  taken.problem.emplace(fmt::format("{}: this framework's settings are read for {}, and not for {}",
                                    printable(fmt::format("{}", fmt::join(taken.keys, ", "))),
                                    fmt::join(readable, ", "), taken.value));
}

void Draft::take_world(const std::string& per_node, const std::string& nodes) {
  take("world", [&]() -> MaybeText {
    const std::optional<int64_t> each = settings.count(per_node);
    if (!each) return std::nullopt;
    return number_text(static_cast<double>(*each) *
                       static_cast<double>(settings.count(nodes).value_or(1)));
  });
}

void Draft::leave(const std::string& key, Effect effect, const std::string& reason,
                  std::vector<std::string> axes) {
  unapplied.push_back({key, effect, reason, std::move(axes)});
}

void Draft::leave_if_on(const std::string& field, Effect effect, const std::string& axis) {
  if (settings.is_on(field)) leave_unless(field, "none", effect, axis);
}

void Draft::leave_unless(const std::string& field, const std::string& usual, Effect effect,
                         const std::string& axis) {
  settings.used_keys();
  std::string reason = reason_of(effect);
  try {
    const std::string value = settings.word(field, usual);
    if (value == usual || (parse_number(value) && parse_number(value) == parse_number(usual)))
      return;
    if (value != "true") reason = fmt::format("as {}, {}", quote(value), reason);
  } catch (const Unresolved&) {
    // It may then be another.
  }
  const std::vector<std::string> keys = settings.used_keys();
  leave(keys.empty() || keys[0].starts_with("--set ") ? field : keys[0], effect, reason,
        axis.empty() ? std::vector<std::string>{} : std::vector{axis});
}

void Draft::note_only_state_is_sharded(const std::string& method) {
  warnings.push_back(fmt::format("{} is taken as sharding only the optimizer's state", method));
}

bool Draft::is_flagged(const std::string& axis) const {
  return std::ranges::any_of(flags_, [&](const auto& flag) {
    return std::ranges::count(suite::find_axis(flag.first)->targets(), axis) > 0;
  });
}

std::string Draft::value_of(const std::string& axis) const {
  const auto flag = flags_.find(axis);
  if (flag != flags_.end() && flag->second.size() == 1) return flag->second[0];
  for (const DraftValue& taken : values) {
    if (taken.axis != axis) continue;
    if (!taken.problem) return taken.value;
    if (flag != flags_.end()) return flag->second[0];
    throw Unresolved(*taken.problem);
  }
  return suite::find_axis(axis)->fallback;
}

bool Draft::uses(const std::string& rule) const {
  try {
    const std::string first = value_of("optimizer");
    return first == rule || (first == "muon" && value_of("muon_scalar_optimizer") == rule);
  } catch (const Unresolved&) {
    return false;
  }
}

int64_t Draft::size_of(const std::string& axis) const {
  if (const auto flag = flags_.find(axis); flag != flags_.end()) {
    uint64_t multiple = 1;
    for (const std::string& value : flag->second)
      multiple = std::min<uint64_t>(comm::kMaxRanks,
                                    std::lcm(multiple, parse_unsigned(value).value_or(1)));
    return static_cast<int64_t>(multiple);
  }
  try {
    return count_of(axis);
  } catch (const Unresolved&) {
    return 0;
  }
}

DraftValue* Draft::find(const std::string& axis) {
  const auto found = std::ranges::find(values, axis, &DraftValue::axis);
  return found == values.end() ? nullptr : &*found;
}

int64_t Draft::count_of(const std::string& axis) const {
  return static_cast<int64_t>(parse_unsigned(value_of(axis)).value_or(0));
}

std::optional<uint64_t> Draft::least_flagged(const std::string& axis) const {
  const auto flag = flags_.find(axis);
  if (flag == flags_.end()) return std::nullopt;
  std::vector<std::optional<uint64_t>> counts;
  for (const std::string& value : flag->second) counts.push_back(parse_unsigned(value));
  return std::ranges::min(counts);
}

void Draft::drop(const std::string& axis) {
  if (const DraftValue* taken = find(axis))
    settings.replaced.insert(taken->keys.begin(), taken->keys.end());
  std::erase_if(values, [&](const DraftValue& taken) { return taken.axis == axis; });
}

}  // namespace optbench::importer
