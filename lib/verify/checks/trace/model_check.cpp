#include "lib/verify/checks/trace/job_checks.h"

#include <fmt/format.h>

#include <cmath>
#include <set>

#include "lib/reference/rounding.h"
#include "lib/verify/gradient/step_ledger.h"

namespace optbench::verify {
namespace {

using subject::LedgerEntry;

constexpr const char* kNotUpdated = "the model does not get the update";

// A tie may go either way, as it does where the master is kept as a remainder.
bool is_cast_of(float master, float weight, DType dtype) {
  float nearest = master;
  reference::round_nearest(dtype, std::span(&nearest, 1));
  return weight == nearest ||
         std::fabs(double{weight} - master) == std::fabs(double{nearest} - master);
}

class ModelCheck final : public JobCheck {
 public:
  explicit ModelCheck(RecordedJob& job) : JobCheck(job), ledgers_(job.ledgers) {}

  void end_step(const StepHeader& header) override {
    ledgers_.add(*source_.file());
    if (header.edited) edited_.insert(header.rank);
    if (!source_.ends_iteration()) return;
    for (const auto& [rank, file] : ledgers_.now.files()) {
      if (edited_.contains(rank)) continue;
      for (const auto& [name, entry] : file.tensors) {
        if (entry.is_stale)
          faults_.add({"model",
                       Allowable::edits,
                       kNotUpdated,
                       fmt::format("the model computes with an old cast of {}, as when one "
                                   "autocast block holds the whole loop",
                                   name),
                       {header.iteration, rank, name, kWholeTensor, "fresh casts", 1, 0}});
        if (!entry.read.empty()) compare_with_keepers(header.iteration, rank, name, entry);
      }
    }
    edited_.clear();
  }

  void conclude(Findings& findings) const override {
    if (compared_ > 0) findings.checks.push_back(judge("model", 0, 0, compared_));
  }

 private:
  // Each probe is held to the rank's own master, or else to the first rank's that has one.
  void compare_with_keepers(int64_t step, int rank, const std::string& name,
                            const LedgerEntry& reader) {
    std::vector<int> keepers = ledgers_.now.group_of(rank, name);
    if (keepers.empty()) {
      for (const auto& entry : ledgers_.now.files()) keepers.push_back(entry.first);
    }
    keepers.insert(keepers.begin(), rank);
    subject::Probes open = reader.read;
    for (const int keeper : keepers) {
      const LedgerEntry* entry = ledgers_.now.find(keeper, name);
      if (entry == nullptr || edited_.contains(keeper) ||
          (!entry->shape.empty() && entry->shape != reader.shape))
        continue;
      for (size_t probe = 0; probe < std::min(open.size(), entry->kept.size()); ++probe) {
        const float master = entry->kept[probe];
        if (!std::isfinite(master) || std::isnan(open[probe])) continue;
        const float weight = std::exchange(open[probe], std::nanf(""));
        ++compared_;
        if (is_cast_of(master, weight, reader.read_dtype)) continue;
        return faults_.add(
            {"model",
             Allowable::edits,
             kNotUpdated,
             cause_of(rank, keeper, name, probe, weight),
             {step, rank, name, kWholeTensor, "a weight of the forward pass", master, weight}});
      }
    }
  }

  std::string cause_of(int rank, int keeper, const std::string& name, size_t probe,
                       float weight) const {
    const LedgerEntry* before = ledgers_.last.find(rank, name);
    const bool is_stale =
        before != nullptr && probe < before->read.size() && before->read[probe] == weight;
    if (!is_stale)
      return fmt::format("the model computes with another {} than its master's cast", name);
    if (keeper == rank)
      return fmt::format("the master of {} is updated, and never copied to the model", name);
    return fmt::format("rank {} updates its part of {}, and rank {} never gathers it", keeper, name,
                       rank);
  }

  RecentLedgers& ledgers_;
  std::set<int> edited_;  // the ranks that declare an edit at the current step
  int64_t compared_ = 0;
};

}  // namespace

void add_model_check(CheckSet& set) { set.add_for_job<ModelCheck>(); }

}  // namespace optbench::verify
