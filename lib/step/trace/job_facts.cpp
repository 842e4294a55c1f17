#include "lib/step/trace/job_facts.h"

#include <fmt/format.h>

#include "lib/core/errors.h"
#include "lib/core/shape.h"
#include "lib/core/text.h"
#include "lib/step/declared_formats.h"

namespace optbench::subject {
namespace {

int64_t tally_at(const Json& entry, const std::string& key) {
  const std::optional<uint64_t> count = parse_count(scalar_text(entry.value(key, Json(0))));
  if (!count || *count > uint64_t{kMaxElements})
    throw InputError(fmt::format("key '{}' must be a count", key));
  return static_cast<int64_t>(*count);
}

}  // namespace

WholeTensor whole_tensor_in(const Json& entry) {
  WholeTensor whole;
  const Json counts = entry.value("non_finite", Json::object());
  const Json digests = entry.value("digests", Json::object());
  const Json totals = entry.value("totals", Json::object());
  for (const Slot slot : kSlots) {
    const auto key = [&](const char* what) { return fmt::format("{}/{}", what, name_of(slot)); };
    if (!totals.empty() && totals.contains(key("after")))
      whole.totals[slot] = {number_at(totals, key("before")), number_at(totals, key("after")),
                            number_at(totals, key("size"))};
    if (!counts.empty()) {
      whole.non_finite_before[slot] = tally_at(counts, key("before"));
      whole.non_finite_after[slot] = tally_at(counts, key("after"));
    }
    whole.digests[slot] = digests.value(std::string(name_of(slot)), "");
  }
  for (const Json& sums : entry.value("blocks", Json::array()))
    whole.worst_blocks.push_back({slot_named(sums.at("slot")), tally_at(sums, "block"),
                                  number_at(sums, "expected"), number_at(sums, "actual"),
                                  number_at(sums, "held"), number_at(sums, "change")});
  whole.is_trainable = flag_at(entry, "trainable", true);
  whole.is_listed_twice = tally_at(entry, "listings") > 1;
  return whole;
}

std::optional<SparseTerms> sparse_terms_in(const Json& entry) {
  if (!entry.contains("sparse")) return std::nullopt;
  return SparseTerms{static_cast<double>(tally_at(entry["sparse"], "terms")),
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
    tensors[entry.key()] = {tally_at(*entry, "updates"), holder->second};
  }
  return tensors;
}

std::optional<IdleClipping> idle_clipping_in(const Json& entry) {
  if (entry.empty()) return std::nullopt;
  return IdleClipping{tally_at(entry, "tensors"), tally_at(entry, "gradients"),
                      flag_at(entry, "before_backward", false)};
}

}  // namespace optbench::subject
