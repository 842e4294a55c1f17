#include "lib/step/trace/trace.h"

#include <fmt/format.h>

#include "lib/core/errors.h"
#include "lib/core/text.h"
#include "lib/step/trace/ledger_file.h"

namespace optbench::subject {
namespace {

// `missing` has the first rank that each iteration lacks.
std::string missing_in_words(const std::map<int64_t, int>& missing) {
  if (missing.empty()) return "";
  return fmt::format(
      "step {} has no file of rank {}{}", missing.begin()->first, missing.begin()->second,
      missing.size() > 1
          ? fmt::format(", and {} lack a rank in all", counted(std::ssize(missing), "step"))
          : "");
}

}  // namespace

Trace::Trace(std::filesystem::path place, const Variants& variants)
    : place_(std::move(place)), variants_(variants), files_(trace_files(place_)) {
  std::error_code ignored;
  if (!std::filesystem::exists(place_, ignored))
    throw InputError(fmt::format("{} does not exist", quote(place_.string())));
  read_run(std::move(JobHistory::runs_in(place_, files_).back()));
}

Trace::Trace(std::filesystem::path place, const Variants& variants, TraceFiles files,
             JobHistory history)
    : place_(std::move(place)), variants_(variants), files_(std::move(files)) {
  read_run(std::move(history));
}

void Trace::read_run(JobHistory history) {
  name = place_.string();
  history_ = std::make_shared<JobHistory>(std::move(history));
  if (files_.empty() && history_->launches().empty())
    throw InputError(fmt::format("{} has no step-*.safetensors files, and no checkpoint",
                                 quote(place_.string())));
  std::erase_if(files_, [&](const auto& entry) { return !history_->includes(entry.first); });
  for (const JobEvent& state : history_->states) {
    for (const auto& entry : state.files) open(state, entry.first);
  }
  for (const auto& [iteration, ranks] : files_) read_headers(iteration, ranks);
}

void Trace::read_headers(int64_t iteration, const std::map<int, std::filesystem::path>& ranks) {
  std::shared_ptr<const TraceFile> first;
  Holders holders;
  for (const auto& entry : ranks) {
    const std::shared_ptr<const TraceFile> file = open(iteration, entry.first);
    if (!first) first = file;
    if (file->world_size != first->world_size || file->run_id != first->run_id)
      throw InputError(fmt::format("{} and {} are of different runs: their {} differs",
                                   quote(first->path().string()), quote(file->path().string()),
                                   file->run_id != first->run_id ? "run_id" : "world_size"));
    std::error_code ignored;
    std::optional<LedgerFile> ledger;
    if (std::filesystem::exists(ledger_path(file->path()), ignored))
      ledger.emplace(ledger_path(file->path()));
    shared_.add(*file, ledger ? &*ledger : nullptr);
    note_problems(*file, holders);
  }
  if (shared_.settle() && !apart_at) apart_at = iteration;
  const int size = std::max(first->world_size, ranks.rbegin()->first + 1);
  for (int rank = 0; rank < size && is_whole_at(iteration); ++rank) {
    if (!ranks.contains(rank)) missing_[iteration] = rank;
  }
  world_size = std::max(world_size, size);
  producer = first->producer;
  declared = first->header.variants;
  if (!first->header.groups.empty()) algorithm = first->header.groups.front().algorithm;
}

void Trace::note_problems(const TraceFile& file, Holders& holders) {
  warnings.insert(file.warnings.begin(), file.warnings.end());
  if (!file.impossible.empty())
    impossible.try_emplace(file.header.iteration, file.impossible.front(), file.header.rank);
  for (size_t index = 0; index < file.tensors.size(); ++index) {
    const TensorRecord& tensor = file.tensors[index];
    const Shape& offset = tensor.extent->offset();
    const std::optional<std::vector<int>>& replicas = file.saved[index].replicas;
    if (replicas && tensor.extent->saved() > 0) {
      const int holder =
          holders.try_emplace({tensor.name, tensor.extent->origin()}, file.header.rank)
              .first->second;
      if (!std::binary_search(replicas->begin(), replicas->end(), holder))
        private_tensors.insert(tensor.name);
    }
    for (size_t axis = 1; axis < offset.size(); ++axis) {
      if (offset[axis] > 0 && !tensor.extent->shard_length()) unplaced.insert(tensor.name);
    }
  }
}

std::vector<std::filesystem::path> Trace::paths() const {
  std::vector<std::filesystem::path> all;
  for (const auto& ranks : files_) {
    for (const auto& entry : ranks.second) {
      all.push_back(entry.second);
      std::error_code ignored;
      if (std::filesystem::exists(ledger_path(entry.second), ignored))
        all.push_back(ledger_path(entry.second));
    }
  }
  for (const JobEvent& state : history_->states) {
    for (const auto& entry : state.files) all.push_back(entry.second);
  }
  return all;
}

std::shared_ptr<const TraceFile> Trace::open(int64_t iteration, int rank) const {
  const auto ranks = files_.find(iteration);
  if (ranks == files_.end() || !ranks->second.contains(rank)) return nullptr;
  const auto file = std::make_shared<TraceFile>(ranks->second.at(rank), iteration, rank, variants_);
  shared_.complete(*file);
  for (size_t index = 0; is_unshared && index < file->tensors.size(); ++index) {
    const Extent& extent = file->extent(index);
    if (extent.shard_length() != element_count(extent.shape()) || file->world_size == 1 ||
        !is_unshared(file->tensors[index].name))
      continue;
    file->saved[index].replicas = {rank};
    file->saved[index].is_unshared = true;
  }
  return file;
}

std::shared_ptr<const TraceFile> Trace::open(const JobEvent& moment, int rank) const {
  if (!moment.files.contains(rank)) return nullptr;
  return std::make_shared<TraceFile>(moment.files.at(rank), moment.step, rank, variants_);
}

int64_t Trace::numbering_offset() const {
  const std::vector<const Launch*> launches = history_->launches();
  if (history_->other_runs == 0 || launches.empty()) return 0;
  return launches.front()->first_step - 1 - launches.front()->start;
}

Trace Trace::only(int64_t iteration) const {
  Trace part = *this;
  part.files_ = {*files_.find(iteration)};
  part.history_ = std::make_shared<JobHistory>();
  return part;
}

// Ranks wait for one another in each step, so if one is killed before it has written a step,
// rank 0 logs at most one more.
bool Trace::is_cut_off(int64_t iteration, int rank) const {
  const Launch* launch = history_->launch_at(iteration);
  if (launch == nullptr || missing_.size() == files_.size()) return false;
  const auto next = files_.upper_bound(iteration);
  const bool is_last = next == files_.end() || history_->launch_at(next->first) != launch;
  const bool has_ended = std::ranges::any_of(history_->states, [&](const JobEvent& state) {
    return state.step >= iteration && history_->launch_at(state.step_in_launch()) == launch &&
           state.files.contains(rank);
  });
  return is_last && !has_ended &&
         (launch->steps.empty() || launch->steps.back().step <= iteration + 1);
}

std::string Trace::missing_ranks() const { return missing_in_words(missing_); }

std::string Trace::ranks_cut_off() const {
  std::map<int64_t, int> missing = missing_;
  std::erase_if(missing, [&](const auto& step) { return !is_cut_off(step.first, step.second); });
  return missing_in_words(missing);
}

std::string Trace::ranks_lost() const {
  std::map<int64_t, int> missing = missing_;
  std::erase_if(missing, [&](const auto& step) { return is_cut_off(step.first, step.second); });
  return missing_in_words(missing);
}

}  // namespace optbench::subject
