#include "lib/verify/checks/trace/restored_state.h"

#include <fmt/format.h>

#include <cmath>

#include "lib/core/group_json.h"
#include "lib/verify/saved_comparison.h"

namespace optbench::verify {
namespace {

using subject::TraceArray;
using subject::TraceFile;

// An fp32 value is a 16-bit one by chance once in 8,192 times or less, so a few are proof.
constexpr int64_t kValuesThatShowRounding = 4;

// A tensor's settings but its lr, with each beta under its own name.
Json flat_settings(const TraceFile& file, size_t index) {
  const Hyperparameters& values = file.header.groups[file.tensors[index].group];
  Json settings = to_json(values);
  settings.erase("lr");
  for (const FieldSpec& field : rule_of(values).fields) {
    if (!field.index) continue;
    settings.erase(field.key);
    settings[field.name] = field.of(values);
  }
  return settings;
}

using StepFiles = std::vector<std::shared_ptr<const TraceFile>>;

// The saving rank's first recorded step, and its last before the save and before the restart.
StepFiles earlier_steps_of(const RestoredFiles& files) {
  const subject::TraceFiles& steps = files.trace.files();
  StepFiles found;
  for (const int64_t step :
       {files.trace.first_step(), files.saved.header.iteration, files.restart.now.step}) {
    const auto next = steps.upper_bound(step);
    if (next == steps.begin()) continue;
    if (auto file = files.trace.open(std::prev(next)->first, files.saved.header.rank))
      found.push_back(std::move(file));
  }
  return found;
}

// Judges one tensor that both files have.
class TensorRestore {
 public:
  TensorRestore(const RestoredFiles& files, const StepFiles& earlier_steps, size_t there,
                size_t here, JobFaults& faults)
      : files_(files),
        earlier_steps_(earlier_steps),
        saved_(files.saved),
        now_(files.now),
        there_(there),
        here_(here),
        name_(now_.tensors[here].name),
        faults_(faults) {}

  int64_t judge_exactly() {
    judge_other_state(true);
    for (const Slot slot : kMoments) {
      if (saved_.tensors[there_].storage.has(slot)) judge_moment(slot);
    }
    if (!has_lost_moments_) judge_count(is_of_state());
    judge_weight();
    judge_settings();
    return compared_;
  }

  void judge_roughly() {
    judge_other_state(false);
    for (const Slot slot : kMoments) {
      if (!saved_.tensors[there_].storage.has(slot) || has_lost_moments_) continue;
      // An embedding's sampled rows may have had no gradient yet, but then it has the moment.
      const SavedDifference difference = compare(slot);
      if (!now_.tensors[here_].storage.has(slot) || (difference.wrong > 0 && difference.is_zeroed))
        blame_moment(slot, difference);
    }
    if (!has_lost_moments_) judge_count(false);
    judge_settings();
    for (const DType dtype : {DType::bf16, DType::fp16}) {
      if (!fits_in(dtype, now_, here_) || fits_in(dtype, saved_, there_)) continue;
      return blame(Allowable::edits, "the weights lost their precision",
                   fmt::format("{} is rounded to {}", name_, traits(dtype).name),
                   place("rounded weights", 0, 1));
    }
  }

 private:
  bool is_of_state() const { return !saved_.lr.empty(); }

  static bool fits_in(DType dtype, const TraceFile& file, size_t index) {
    const int64_t length = std::min<int64_t>(file.extent(index).saved(), 256);
    std::vector<float> values(static_cast<size_t>(length));
    file.read(index, TraceArray::after(Slot::master), 0, values);
    return length >= kValuesThatShowRounding && is_rounding_of(dtype, values, values);
  }

  // The digests cover what the files do not hold, where both are of the same shard.
  SavedDifference compare(Slot slot) {
    SavedDifference difference = compare_saved(
        {saved_, there_, TraceArray::after(slot)}, {now_, here_, TraceArray::after(slot)},
        fmt::format("loaded {}", name_of(slot)), files_.pool);
    compared_ += difference.compared;
    const std::string& old = saved_.saved[there_].whole.digests[slot];
    const std::string& digest = now_.saved[here_].whole.digests[slot];
    if (difference.wrong == 0 && !old.empty() && !digest.empty() && old != digest &&
        files_.restart.is_exact && saved_.extent(there_) == now_.extent(here_)) {
      return SavedDifference::of_one(
          place(fmt::format("changes to loaded {}", name_of(slot)), 0, 1));
    }
    return difference;
  }

  static std::string fate_of(const SavedDifference& difference) {
    if (difference.is_zeroed) return "is zero";
    if (difference.is_bf16_rounding || difference.is_fp16_rounding)
      return fmt::format("is rounded to {}", difference.is_bf16_rounding ? "bf16" : "fp16");
    return "is not what was saved";
  }

  // An unknown rule's state is known by its keys and their digests. Another rank's keys say
  // nothing, since a rule may keep some on one rank alone.
  void judge_other_state(bool is_exact) {
    if (saved_.header.rank != now_.header.rank || saved_.world_size != now_.world_size) return;
    const subject::Extent& shard = saved_.extent(there_);
    if (shard.origin() != now_.extent(here_).origin() ||
        shard.shard_length() != now_.extent(here_).shard_length())
      return;
    const subject::WholeTensor& old = saved_.saved[there_].whole;
    const std::map<std::string, std::string>& loaded = now_.saved[here_].whole.state_before;
    for (const auto& [key, digest] : is_of_state() ? old.state_before : old.state_after) {
      const auto found = loaded.find(key);
      ++compared_;
      if (found != loaded.end() && (!is_exact || found->second == digest)) continue;
      has_lost_moments_ = true;
      return blame(Allowable::fresh_state, kLostState,
                   fmt::format("{} of {} {}", key, name_,
                               found == loaded.end()
                                   ? "is fresh, as when the optimizer's state is not loaded"
                                   : "is not what was saved"),
                   place("changes to loaded " + key, 0, 1));
    }
  }

  void judge_moment(Slot slot) {
    const SavedDifference difference = compare(slot);
    const bool is_gone = !now_.tensors[here_].storage.has(slot);
    if ((is_gone || difference.wrong > 0) && !has_lost_moments_) blame_moment(slot, difference);
  }

  void blame_moment(Slot slot, const SavedDifference& difference) {
    has_lost_moments_ = true;
    std::string fate = fate_of(difference);
    if (!now_.tensors[here_].storage.has(slot)) {
      fate = "is fresh, as when the optimizer's state is not loaded";
    } else if (const std::optional<Slot> second = saved_.tensors[there_].storage.average(2);
               second && slot != second && !difference.is_zeroed &&
               compare_saved({saved_, there_, TraceArray::after(*second)},
                             {now_, here_, TraceArray::after(slot)}, "", files_.pool)
                       .wrong == 0) {
      fate = fmt::format("is the saved {}: the moments are swapped", name_of(*second));
    }
    blame(Allowable::fresh_state, kLostState,
          fmt::format("{} of {} {}", name_of(slot), name_, fate),
          difference.wrong > 0 ? difference.first : place("the moments kept", 1, 0));
  }

  // A step's file has the recorder's count, which a library may keep otherwise where a tensor has
  // no gradient. So only a saved state's is held to equality.
  void judge_count(bool is_exact) {
    const int64_t before = saved_.counts[there_] - (saved_.header.updates(there_) ? 0 : 1);
    const int64_t after = now_.counts[here_] - 1;
    if (!saved_.tensors[there_].storage.has_count() || after == before || (!is_exact && after > 0))
      return;
    blame(Allowable::fresh_state, kLostState,
          fmt::format("{} has {} updates behind it, not {}{}", name_, after, before,
                      after == 0 ? ": the count was reset" : ""),
          place("step", static_cast<double>(before), static_cast<double>(after)));
  }

  void judge_weight() {
    if (now_.saved[here_].whole.is_stepped_elsewhere) return;
    const Slot slot = saved_.tensors[there_].storage.weight();
    const SavedDifference difference = compare(slot);
    if (difference.wrong == 0) return;
    const bool is_rounded = difference.is_bf16_rounding || difference.is_fp16_rounding;
    blame(Allowable::edits,
          is_rounded ? "the weights lost their precision" : "the weights were not restored",
          fmt::format("{}{} {}", slot == Slot::master ? "the master of " : "", name_,
                      fate_of(difference)),
          difference.first);
  }

  void judge_settings() {
    const Json old = flat_settings(saved_, there_);
    const Json settings = flat_settings(now_, here_);
    for (auto entry = old.begin(); entry != old.end() && settings != old; ++entry) {
      const Json value = settings.value(entry.key(), Json());
      if (value == *entry || value.is_null() || is_scheduled(entry.key(), *entry, value)) continue;
      const auto number = [](const Json& x) { return x.is_number() ? x.get<double>() : NAN; };
      return blame(Allowable::new_settings, "a group's settings were not restored",
                   fmt::format("{} of {} is {}, and was {}", entry.key(), name_, value.dump(),
                               entry->dump()),
                   place(entry.key(), number(*entry), number(value)));
    }
  }

  // A setting that changed in the course of the run may have changed as much again.
  bool is_scheduled(const std::string& key, const Json& old, const Json& value) const {
    if (!old.is_number() || !value.is_number()) return false;
    double reach = 1e-6 * std::fabs(old.get<double>());
    for (const std::shared_ptr<const TraceFile>& file : earlier_steps_) {
      const std::optional<size_t> index = file->find(name_);
      const Json earlier = index ? flat_settings(*file, *index).value(key, old) : old;
      reach = std::max(reach, 4 * std::fabs(earlier.get<double>() - old.get<double>()));
    }
    return std::fabs(value.get<double>() - old.get<double>()) <= reach;
  }

  Failure place(std::string state, double expected, double actual) const {
    return {0, now_.header.rank, name_, kWholeTensor, std::move(state), expected, actual};
  }

  void blame(Allowable kind, const char* reason, const std::string& what, Failure failure) {
    failure.step = files_.restart.now.step + 1;
    faults_.add({"resume", kind, reason,
                 fmt::format("{} goes on from {}step {}, but {}", name_of(files_.restart),
                             files_.restart.is_exact ? "" : "near ", saved_.header.iteration, what),
                 std::move(failure)});
  }

  const RestoredFiles& files_;
  const StepFiles& earlier_steps_;
  const TraceFile& saved_;
  const TraceFile& now_;
  size_t there_;
  size_t here_;
  const std::string& name_;
  JobFaults& faults_;
  int64_t compared_ = 0;
  bool has_lost_moments_ = false;
};

}  // namespace

std::string name_of(const subject::Restart& restart) {
  return fmt::format("the {} before step {}",
                     restart.now.kind == subject::JobEvent::Kind::load ? "load" : "restart",
                     restart.now.step + 1);
}

int64_t judge_restored_state(const RestoredFiles& files, JobFaults& faults) {
  const bool is_same_rank = files.saved.header.rank == files.now.header.rank &&
                            files.saved.world_size == files.now.world_size;
  const StepFiles earlier_steps = earlier_steps_of(files);
  int64_t compared = 0;
  for (size_t here = 0; here < files.now.tensors.size(); ++here) {
    const std::string& name = files.now.tensors[here].name;
    const std::optional<size_t> there = files.saved.find(name);
    if (!there || (!is_same_rank && files.trace.private_tensors.contains(name)) ||
        files.saved.extent(*there).shape() != files.now.extent(here).shape() ||
        overlaps(files.saved.extent(*there), files.now.extent(here)).empty())
      continue;
    TensorRestore tensor(files, earlier_steps, *there, here, faults);
    if (files.restart.is_exact) {
      compared += tensor.judge_exactly();
    } else {
      tensor.judge_roughly();
    }
  }
  return compared;
}

}  // namespace optbench::verify
