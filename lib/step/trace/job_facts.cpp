#include "lib/step/trace/job_facts.h"

#include <fmt/format.h>

#include <cmath>

#include "lib/core/errors.h"
#include "lib/step/declared_formats.h"

namespace optbench::subject {

int64_t count_at(const Json& entry, const std::string& key, std::optional<double> fallback,
                 int64_t most) {
  if (!entry.is_object()) throw InputError(fmt::format("key '{}' must be in an object", key));
  const double value = number_at(entry, key, fallback);
  if (!(value >= 0 && value <= static_cast<double>(most)) || value != std::floor(value))
    throw InputError(fmt::format("key '{}' must be a whole number from 0 to {}", key, most));
  return static_cast<int64_t>(value);
}

WholeTensor whole_tensor_in(const Json& entry) {
  WholeTensor whole;
  const Json counts = entry.value("non_finite", Json::object());
  const Json digests = entry.value("digests", Json::object());
  const Json totals = entry.value("totals", Json::object());
  // The keys are "WHEN/SLOT".
  const auto slot_in = [](const std::string& key) {
    return slot_named(key.substr(key.find('/') + 1));
  };
  for (auto item = totals.begin(); item != totals.end(); ++item) {
    const Slot slot = slot_in(item.key());
    const auto sum = [&](const char* when) {
      return number_at(totals, fmt::format("{}/{}", when, name_of(slot)));
    };
    if (item.key().starts_with("after/"))
      whole.totals[slot] = {sum("before"), sum("after"), sum("size")};
  }
  for (auto item = counts.begin(); item != counts.end(); ++item)
    (item.key().starts_with("after/") ? whole.non_finite_after
                                      : whole.non_finite_before)[slot_in(item.key())] =
        count_at(counts, item.key());
  for (auto item = digests.begin(); item != digests.end(); ++item)
    whole.digests[slot_named(item.key())] = item->get<std::string>();
  if (const auto state = entry.find("state"); state != entry.end()) {
    whole.state_before = state->value("before", whole.state_before);
    whole.state_after = state->value("after", whole.state_after);
    const Json nans = state->value("nans", Json::object());
    for (auto item = nans.begin(); item != nans.end(); ++item)
      whole.state_nans[item.key()] = count_at(nans, item.key());
  }
  for (const Json& sums : entry.value("blocks", Json::array())) {
    whole.worst_blocks.push_back({slot_named(sums.at("slot")), count_at(sums, "block"),
                                  number_at(sums, "expected"), number_at(sums, "actual"),
                                  number_at(sums, "held"), number_at(sums, "change")});
    if (!sums.contains("direction")) continue;
    BlockSums& block = whole.worst_blocks.back();
    block.expected = number_at(sums, "old");
    block.direction = number_at(sums, "direction");
    block.change = number_at(sums, "direction_size");
  }
  if (const Json sums = entry.value("sums", Json()); !sums.is_null())
    whole.sums = {number_at(sums, "weights"), number_at(sums, "directions"),
                  number_at(sums, "products", 0), number_at(sums, "magnitudes", 0),
                  number_at(sums, "clip", 1)};
  whole.is_trainable = flag_at(entry, "trainable", true);
  whole.is_stepped_elsewhere = flag_at(entry, "stepped_elsewhere", false);
  whole.is_listed_twice = count_at(entry, "listings") > 1;
  return whole;
}

std::optional<SparseTerms> sparse_terms_in(const Json& entry) {
  if (!entry.contains("sparse")) return std::nullopt;
  return SparseTerms{static_cast<double>(count_at(entry["sparse"], "terms")),
                     number_at(entry["sparse"], "magnitude")};
}

std::map<std::string, UnmovedTensor> unmoved_tensors_in(const Json& entries) {
  using Holder = UnmovedTensor::Holder;
  static const std::map<std::string, Holder> holders{
      {"optimizer", Holder::optimizer}, {"master", Holder::master}, {"none", Holder::none}};
  std::map<std::string, UnmovedTensor> tensors;
  for (auto entry = entries.begin(); entry != entries.end(); ++entry) {
    const auto holder = holders.find(entry->value("holder", ""));
    if (holder == holders.end()) throw InputError("a holder must be optimizer, master or none");
    tensors[entry.key()] = {count_at(*entry, "updates"), holder->second};
  }
  return tensors;
}

std::optional<IdleClipping> idle_clipping_in(const Json& entry) {
  if (entry.empty()) return std::nullopt;
  return IdleClipping{count_at(entry, "tensors"), count_at(entry, "gradients"),
                      flag_at(entry, "before_backward", false), flag_at(entry, "after_copy", false),
                      flag_at(entry, "scaled", false)};
}

AskedSetting asked_setting_in(const Json& entry) {
  return {entry.at("name"), number_at(entry, "value"), numbers_at(entry, "found")};
}

}  // namespace optbench::subject
