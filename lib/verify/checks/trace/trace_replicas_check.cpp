#include "lib/verify/checks/trace/job_checks.h"

#include <fmt/format.h>

#include "lib/verify/saved_comparison.h"

namespace optbench::verify {
namespace {

using subject::TraceArray;
using subject::TraceFile;

constexpr size_t kMostOpenFiles = 64;

class TraceReplicasCheck final : public JobCheck {
 public:
  using JobCheck::JobCheck;

  void begin_step(const StepHeader& header) override {
    const TraceFile& file = *source_.file();
    if (!skipped_) skipped_ = header.skipped;
    verdict_.add_count(header, "", "skipped", *skipped_ ? 1 : 0, header.skipped ? 1 : 0,
                       "only some ranks skip the step");
    for (size_t index = 0; index < file.tensors.size(); ++index) {
      const subject::TensorRecord& tensor = file.tensors[index];
      const std::optional<std::vector<int>>& listed = file.saved[index].replicas;
      if (file.saved[index].is_unshared) faults_.excuses(Allowable::unshared, tensor.name);
      add_shard(file, index);
      if (tensor.extent->saved() == 0) continue;
      const int holder =
          holders_.try_emplace({tensor.name, tensor.extent->origin()}, header.rank).first->second;
      const int leader = listed ? listed->front() : holder;
      const std::shared_ptr<const TraceFile> other =
          leader < header.rank ? open(header.iteration, leader) : nullptr;
      if (!other) continue;
      const std::optional<size_t> there = other->find(tensor.name);
      const bool is_held = there && other->extent(*there).shape() == tensor.extent->shape() &&
                           other->extent(*there).origin() == tensor.extent->origin();
      verdict_.add_count(header, tensor.name, "replica", 1, is_held ? 1 : 0,
                         fmt::format("rank {} should hold the same shard, and does not", leader));
      if (is_held) compare(*other, *there, file, index);
    }
  }

  void end_step(const StepHeader& header) override {
    if (!source_.ends_iteration()) return;
    for (const auto& [name, spread] : std::exchange(spreads_, {})) {
      if (source_.file()->world_size > 1 && source_.trace().is_whole_at(header.iteration))
        judge_spread(header, name, spread);
    }
    holders_.clear();
    files_.clear();
    skipped_.reset();
  }

  void end_run() override {
    if (const std::optional<int64_t> step = source_.trace().apart_at)
      faults_.add({"replicas",
                   Allowable::unshared,
                   "the ranks train separate models",
                   "they have tensors of the same names and shapes, and share no weight and no "
                   "gradient, as when the model is not wrapped for data parallelism",
                   {*step, 0, "", 0, "shared tensors", 1, 0}});
  }

  void conclude(Findings& findings) const override {
    if (verdict_.has_result()) findings.checks.push_back(verdict_.result("replicas"));
  }

 private:
  // Of one tensor, over the ranks so far.
  struct Spread {
    int64_t length = 0;
    bool is_known = true;                         // every shard's shape is
    std::map<Shape, int64_t> shards;              // their lengths, by offset
    std::map<std::vector<int>, int64_t> holders;  // of each list of replicas
    std::optional<std::tuple<Shape, int64_t, float, Hyperparameters>> first_update;
  };

  void add_shard(const TraceFile& file, size_t index) {
    const subject::TensorRecord& tensor = file.tensors[index];
    const subject::Extent& extent = *tensor.extent;
    Spread& spread = spreads_[tensor.name];
    if (file.saved[index].replicas) ++spread.holders[file.saved[index].replicas.value()];
    const int64_t length = element_count(extent.shape());
    spread.is_known =
        spread.is_known && extent.shard_length() && (spread.length == 0 || spread.length == length);
    spread.length = length;
    int64_t& held = spread.shards[extent.origin()];
    held = std::max(held, extent.shard_length().value_or(0));
    if (!file.header.updates(index) || extent.saved() == 0) return;
    const Hyperparameters& values = file.header.groups[tensor.group];
    if (!spread.first_update)
      spread.first_update = {extent.origin(), file.counts[index], file.header.grad_scale, values};
    const auto& [offset, count, scale, settings] = *spread.first_update;
    if (offset == extent.origin()) return;
    verdict_.add_count(file.header, tensor.name, "step", count, file.counts[index],
                       "the shards of one tensor have different counts");
    verdict_.add_count(
        file.header, tensor.name, "the same settings", 1,
        scale == file.header.grad_scale && settings == values ? 1 : 0,
        "the shards of one tensor have different hyperparameters or gradient scales");
  }

  void judge_spread(const StepHeader& header, const std::string& name, const Spread& spread) {
    for (const auto& [ranks, count] : spread.holders)
      verdict_.add_count(header, name, "replicas", std::ssize(ranks), count,
                         "a rank that is listed as a replica does not hold the shard");
    int64_t held = 0;
    for (const auto& shard : spread.shards) held += shard.second;
    if (spread.is_known)
      verdict_.add_count(
          header, name, "elements held", spread.length, held,
          held < spread.length ? "no rank holds some of the tensor" : "the ranks' shards overlap");
  }

  std::shared_ptr<const TraceFile> open(int64_t iteration, int rank) {
    if (files_.size() == kMostOpenFiles && !files_.contains(rank)) files_.clear();
    std::shared_ptr<const TraceFile>& file = files_[rank];
    if (!file) file = source_.trace().open(iteration, rank);
    return file;
  }

  void compare(const TraceFile& other, size_t there, const TraceFile& file, size_t here) {
    const auto compare_array = [&](TraceArray array, const std::string& state,
                                   const std::string& cause) {
      SavedDifference difference =
          compare_saved({other, there, array}, {file, here, array}, state, source_.pool());
      difference.first.against = other.header.rank;
      if (verdict_.add(difference)) verdict_.cause = cause;
    };
    const subject::TensorRecord& tensor = file.tensors[here];
    std::vector<Slot> slots;
    for (const Slot slot : kCausalOrder) {
      // An unknown rule may keep a tensor's state on one rank alone, or another on each.
      if (!is_weight(slot) && !tensor.storage.has_known_rule()) continue;
      if (tensor.storage.has(slot) || other.tensors[there].storage.has(slot)) slots.push_back(slot);
    }
    for (const Slot slot : slots)
      compare_array(TraceArray::before(slot), fmt::format("initial {}", name_of(slot)),
                    "the replicas had parted before this step");
    if (!file.header.skipped && !(tensor.frozen && other.tensors[there].frozen))
      compare_array({}, "grad",
                    fmt::format("the gradient of {} is not summed over its replicas", tensor.name));
    for (const Slot slot : slots)
      compare_array(TraceArray::after(slot), std::string(name_of(slot)),
                    why_they_part(other, there, file, here));
  }

  static std::string why_they_part(const TraceFile& other, size_t there, const TraceFile& file,
                                   size_t here) {
    if (other.header.grad_scale != file.header.grad_scale)
      return fmt::format("the ranks scale the gradient by different factors, {:.6g} and {:.6g}",
                         other.header.grad_scale, file.header.grad_scale);
    if (other.counts[there] != file.counts[here])
      return fmt::format("the ranks' counts differ: {} and {}", other.counts[there],
                         file.counts[here]);
    if (other.header.groups[other.tensors[there].group] !=
        file.header.groups[file.tensors[here].group])
      return "the ranks' hyperparameters differ";
    for (const std::optional<SlotFormat>& format : file.tensors[here].storage.slots.items) {
      if (format && format->rounding == Rounding::stochastic)
        return "the replicas draw different rounding noise";
    }
    return std::string(kNoKnownCause);
  }

  SavedVerdict verdict_;
  // These four are of the current iteration.
  std::map<std::string, Spread> spreads_;
  std::map<std::pair<std::string, Shape>, int> holders_;
  std::map<int, std::shared_ptr<const TraceFile>> files_;
  std::optional<bool> skipped_;
};

}  // namespace

void add_trace_replicas_check(CheckSet& set) { set.add_for_job<TraceReplicasCheck>(); }

}  // namespace optbench::verify
