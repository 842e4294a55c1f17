#include "lib/step/trace/trace.h"

#include <fmt/format.h>

#include "lib/core/errors.h"
#include "lib/core/text.h"
#include "lib/step/trace/ledger_file.h"

namespace optbench::subject {

Trace::Trace(std::filesystem::path place, const Variants& variants)
    : place_(std::move(place)), variants_(variants), files_(trace_files(place_)) {
  std::error_code ignored;
  if (!std::filesystem::exists(place_, ignored))
    throw InputError(fmt::format("{} does not exist", quote(place_.string())));
  history_ = std::make_shared<JobHistory>(place_, files_);
  if (files_.empty() && history_->launches().empty())
    throw InputError(fmt::format("{} has no step-*.safetensors files", quote(place_.string())));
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

std::string Trace::missing_ranks() const {
  if (missing_.empty()) return "";
  return fmt::format(
      "step {} has no file of rank {}{}", missing_.begin()->first, missing_.begin()->second,
      missing_.size() > 1
          ? fmt::format(", and {} lack a rank in all", counted(std::ssize(missing_), "step"))
          : "");
}

std::vector<Trace> find_traces(const std::vector<std::string>& places, const Variants& variants) {
  const auto holds_trace = [](const std::filesystem::path& folder) {
    return !trace_files(folder).empty() || !states_in(folder).empty();
  };
  std::vector<Trace> traces;
  for (const std::string& place : places) {
    std::set<std::filesystem::path> inner;
    std::error_code ignored;
    for (const auto& entry : std::filesystem::directory_iterator(place, ignored)) {
      if (entry.is_directory(ignored) && holds_trace(entry.path())) inner.insert(entry.path());
    }
    if (inner.empty() || holds_trace(place)) traces.emplace_back(place, variants);
    for (const std::filesystem::path& folder : inner) traces.emplace_back(folder, variants);
  }
  return traces;
}

}  // namespace optbench::subject
