#include "lib/verify/gradient/step_ledger.h"

#include <algorithm>
#include <limits>
#include <utility>

#include "lib/verify/bounds/step_bound.h"

namespace optbench::verify {
namespace {

using subject::LedgerEntry;

// 1, unless the ranks fall into sets of one size whose terms are equal.
int64_t repeats_in(const PassSum& sum) {
  std::map<int, std::vector<double>> totals;
  for (const PassTerm& term : sum.terms) {
    std::vector<double>& total = totals[term.rank];
    total.resize(sum.probes);
    for (size_t probe = 0; probe < sum.probes; ++probe) total[probe] += (*term.values)[probe];
  }
  std::map<std::vector<double>, int64_t> counts;
  for (auto& entry : totals) {
    std::erase_if(entry.second, [](double value) { return value != value; });
    ++counts[entry.second];
  }
  const int64_t first = counts.empty() ? 1 : counts.begin()->second;
  return std::ranges::all_of(counts, [&](const auto& entry) { return entry.second == first; })
             ? first
             : 1;
}

}  // namespace

void StepLedger::add(const subject::TraceFile& file) {
  const std::filesystem::path path = subject::ledger_path(file.path());
  std::error_code ignored;
  const int rank = file.header.rank;
  if (files_.contains(rank) || !std::filesystem::exists(path, ignored)) return;
  for (auto& [name, entry] : files_.try_emplace(rank, path).first->second.tensors) {
    const std::optional<size_t> index = file.find(entry.holder);
    if (!index) continue;
    holders_[{rank, name}] = {file.saved[*index].replicas, file.tensors[*index].storage.grad};
    if (file.saved[*index].is_unshared) entry.ranks = {rank};
  }
}

const LedgerEntry* StepLedger::find(int rank, const std::string& name) const {
  const auto file = files_.find(rank);
  if (file == files_.end()) return nullptr;
  const auto entry = file->second.tensors.find(name);
  return entry == file->second.tensors.end() ? nullptr : &entry->second;
}

std::vector<int> StepLedger::group_of(int rank, const std::string& name) const {
  const LedgerEntry* entry = find(rank, name);
  if (entry != nullptr && entry->ranks) return *entry->ranks;
  const auto holder = holders_.find({rank, name});
  return holder == holders_.end() ? std::vector<int>{}
                                  : holder->second.replicas.value_or(std::vector<int>{});
}

int64_t StepLedger::passes() const {
  int64_t most = 0;
  for (const auto& entry : files_) most = std::max(most, std::ssize(entry.second.loss_factors));
  return most;
}

const PassSum& StepLedger::sum_over(const std::vector<int>& ranks, const std::string& name,
                                    const Shape& shape) {
  const auto [place, is_new] = sums_.try_emplace({name, shape, ranks});
  PassSum& sum = place->second;
  if (!is_new) return sum;
  sum.probes = std::numeric_limits<size_t>::max();
  bool are_copies_known = false;
  for (const auto& [rank, file] : files_) {
    if (!ranks.empty() && !std::ranges::binary_search(ranks, rank)) continue;
    const LedgerEntry* entry = find(rank, name);
    if (!file.unseen.empty()) sum.unseen = file.unseen;
    if (entry != nullptr && !entry->unseen.empty()) sum.unseen = entry->unseen;
    if (entry == nullptr || entry->rows.empty() || (!shape.empty() && entry->shape != shape))
      continue;
    ++sum.ranks;
    sum.probes = std::min(sum.probes, entry->rows.front().size());
    sum.dtype = coarser_of(sum.dtype, entry->dtype);
    sum.listings = std::max(sum.listings, entry->listings);
    are_copies_known = are_copies_known || entry->copies;
    const double share = 1 / static_cast<double>(entry->copies.value_or(1));
    for (size_t row = 0; row < entry->rows.size(); ++row)
      sum.terms.push_back({rank, entry->passes[row], share, &entry->rows[row]});
  }
  if (!are_copies_known && sum.ranks > 1) sum.repeats = repeats_in(sum);
  return sum;
}

std::vector<GivenGradient> StepLedger::match() {
  std::vector<GivenGradient> all;
  for (const auto& [key, holder] : holders_) {
    const auto& [rank, name] = key;
    const LedgerEntry* entry = find(rank, name);
    const PassSum& own = sum_over(group_of(rank, name), name, entry->shape);
    const PassSum& everyones = sum_over({}, name, entry->shape);
    all.push_back({rank, name, entry, &own, everyones.ranks > own.ranks ? &everyones : nullptr,
                   holder.dtype});
  }
  return all;
}

void RecentLedgers::add(const subject::TraceFile& file) {
  if (file.header.iteration != step) {
    last = std::exchange(now, {});
    last_step = std::exchange(step, file.header.iteration);
  }
  now.add(file);
}

}  // namespace optbench::verify
