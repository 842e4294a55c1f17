#include "lib/import/recorded_job.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <set>

#include "lib/import/recorded_formats.h"
#include "lib/import/schedule_fit.h"
#include "lib/step/trace/ledger_file.h"
#include "lib/step/trace/trace_search.h"
#include "lib/subject/checkpoint/open_checkpoint.h"
#include "lib/suite/replay_case.h"

namespace optbench::importer {
namespace {

struct TrainedTensor {
  Shape shape;
  size_t group = 0;
  Storage storage;
};

void take_recorded(Draft& draft, const suite::AxisValues& values, const std::string& source) {
  for (const auto& [axis, value] : values) {
    draft.drop(axis);
    draft.values.push_back({axis, suite::find_axis(axis)->domain.canonical(value), {source}});
  }
}

// The policy that gives each tensor its group's decay; empty if none does.
std::string recorded_decay_policy(const std::vector<Hyperparameters>& groups,
                                  const std::vector<TrainedTensor>& tensors, double decay) {
  const auto fits = [&](double of_vectors) {
    return std::ranges::all_of(tensors, [&](const TrainedTensor& tensor) {
      return groups.at(tensor.group).weight_decay == (tensor.shape.size() > 1 ? decay : of_vectors);
    });
  };
  if (fits(decay)) return "all";
  return fits(0) ? "matrices" : "";
}

// Of the groups' rules, lr and decay, optbench has one each, but for Muon's second rule.
void take_recorded_groups(Draft& draft, const std::vector<Hyperparameters>& groups,
                          const TrainedTensor& largest, const std::vector<TrainedTensor>& tensors) {
  const auto matrix_group = std::ranges::find_if(
      groups, [](const Hyperparameters& group) { return rule_of(group).reach == Reach::matrix; });
  const bool is_chained = matrix_group != groups.end();
  Hyperparameters main = is_chained ? *matrix_group : groups.at(largest.group);
  for (const Hyperparameters& group : groups)
    main.weight_decay = std::max(main.weight_decay, group.weight_decay);
  const auto settings_of = [&](Hyperparameters group) {
    group.weight_decay = main.weight_decay;
    group.lr = main.lr;
    suite::AxisValues values = suite::recorded_values(group);
    for (const char* axis : {"model", "clip_grad"}) values.erase(axis);
    return values;
  };
  suite::AxisValues values = settings_of(main);
  std::set<std::string> differing;
  for (const TrainedTensor& tensor : tensors) {
    const Hyperparameters& group = groups.at(tensor.group);
    if (group.lr != main.lr) differing.insert("lr");
    suite::AxisValues own = settings_of(group);
    if (is_chained && (group.algorithm == Algorithm::adam || group.algorithm == Algorithm::lion)) {
      own["muon_scalar_optimizer"] = own.at("optimizer");
      own.erase("optimizer");
    }
    for (const auto& [axis, value] : own) {
      if (values.emplace(axis, value).first->second != value) differing.insert(axis);
    }
  }
  const std::string policy = recorded_decay_policy(groups, tensors, main.weight_decay);
  values["decay_policy"] = policy.empty() ? "matrices" : policy;
  if (policy.empty()) differing.insert("decay_policy");
  for (const std::string& axis : differing)
    draft.leave(axis, Effect::update, "it differs between the job's groups",
                {axis == "lr" ? "lr_overrides" : axis});
  if (main.algorithm == Algorithm::unknown) {
    values.erase("optimizer");
    draft.take("optimizer", []() -> MaybeText { throw Unresolved("its rule is not known"); });
  }
  take_recorded(draft, values, "param_groups");
}

// Returns the largest tensor, whose group and formats stand for the job's.
const TrainedTensor& take_recorded_state(Draft& draft, const std::vector<Hyperparameters>& groups,
                                         const std::vector<TrainedTensor>& tensors) {
  if (tensors.empty()) throw InputError("it holds no optimizer's settings");
  const TrainedTensor& largest = *std::ranges::max_element(
      tensors, {}, [](const TrainedTensor& tensor) { return element_count(tensor.shape); });
  take_recorded_groups(draft, groups, largest, tensors);
  const Storage& storage = largest.storage;
  const suite::AxisValues formats = formats_of(storage);
  take_recorded(draft, formats, "state");
  for (const auto& [order, axis] : {std::pair{1, "exp_avg_dtype"}, {2, "exp_avg_sq_dtype"}}) {
    const std::optional<Slot> slot = storage.average(order);
    if (slot && !storage.is_factored(*slot) && !formats.contains(axis))
      draft.leave(axis, Effect::state, "the job's format is not one that optbench stores", {axis});
  }
  return largest;
}

// A group's lr at each applied step. It is empty unless the logs begin with the job.
std::vector<double> logged_rates(const subject::Trace& trace, size_t group) {
  std::vector<double> rates;
  const std::vector<const subject::Launch*> launches = trace.history().launches();
  if (launches.empty() || launches.front()->start > 0) return rates;
  // A restart may repeat steps, so only the first launch is one unbroken run.
  for (const subject::LoggedStep& step : launches.front()->steps) {
    if (group >= step.lr.size()) return {};
    if (!step.skipped) rates.push_back(std::max(step.lr[group], 0.0));
  }
  return rates;
}

void take_recorded_schedule(Draft& draft, const subject::Trace& trace, size_t group) {
  std::vector<double> rates = logged_rates(trace, group);
  bool is_unbroken = !rates.empty();
  if (rates.empty()) {
    for (const auto& [iteration, ranks] : trace.files()) {
      const auto file = trace.open(iteration, ranks.begin()->first);
      if (group < file->header.groups.size()) rates.push_back(file->header.groups[group].lr);
    }
    is_unbroken = std::ranges::min(rates) == std::ranges::max(rates) ||
                  trace.last_step() == std::ssize(rates);
  }
  if (const auto fitted = is_unbroken ? fitted_schedule(rates) : std::nullopt) {
    take_recorded(draft, *fitted, "steps");
    draft.notes.push_back(
        fmt::format("the schedule is the one that gives the lr of its {}; later steps may differ",
                    counted(std::ssize(rates), "step")));
    return;
  }
  take_recorded(draft, {{"lr", number_text(std::ranges::max(rates))}}, "steps");
  draft.leave("schedule", Effect::schedule, "no schedule was found that gives the recorded lr",
              {"lr_decay_style"});
}

// optbench schedules only the lr from a trace, so any other setting that moves is unapplied.
void leave_moving_settings(Draft& draft, const subject::Trace& trace,
                           const std::vector<Hyperparameters>& last) {
  std::set<std::string> moving;
  for (const auto& [iteration, ranks] : trace.files()) {
    const auto file = trace.open(iteration, ranks.begin()->first);
    for (size_t index = 0; index < std::min(last.size(), file->header.groups.size()); ++index) {
      Hyperparameters group = file->header.groups[index];
      group.lr = last[index].lr;
      const suite::AxisValues then = suite::recorded_values(group);
      for (const auto& [axis, value] : suite::recorded_values(last[index])) {
        if (then.contains(axis) && then.at(axis) != value) moving.insert(axis);
      }
    }
  }
  for (const std::string& axis : moving)
    draft.leave(axis, Effect::update, "it changes from step to step", {axis});
}

// Whether the last step's gradients were clamped, or scaled by a call that left no limit on a norm.
bool has_other_clipping(const subject::Trace& trace, const subject::StepHeader& header) {
  const std::filesystem::path path =
      subject::ledger_path(trace.files().rbegin()->second.begin()->second);
  if (std::error_code ignored; !std::filesystem::exists(path, ignored)) return false;
  const subject::LedgerFile ledger(path);
  return ledger.max_value || std::ranges::any_of(ledger.tensors, [&](const auto& named) {
           return std::isfinite(named.second.clamp) ||
                  (named.second.clipped_by != 1 && header.max_norm == 0);
         });
}

void draft_from_trace(const std::filesystem::path& place, Draft& draft) {
  const std::vector<subject::Trace> traces = subject::find_traces({place.string()}, {});
  const subject::Trace& trace = traces.front();
  if (trace.files().empty()) throw InputError("it has no recorded step");
  if (traces.size() > 1)
    draft.notes.push_back(
        fmt::format("it holds several traces, and {} is read", quote(trace.name)));
  draft.inputs = trace.paths();
  // The last step has all the state, and is past the zero lr with which a warm-up may begin.
  const auto file = trace.open(trace.last_step(), trace.files().rbegin()->second.begin()->first);
  std::vector<TrainedTensor> tensors;
  for (const subject::TensorRecord& tensor : file->tensors) {
    if (!tensor.frozen) tensors.push_back({tensor.logical_shape(), tensor.group, tensor.storage});
  }
  const subject::StepHeader& header = file->header;
  const TrainedTensor& largest = take_recorded_state(draft, header.groups, tensors);
  take_recorded_schedule(draft, trace, largest.group);
  suite::AxisValues values{{"clip_grad", number_text(header.max_norm)},
                           {"main_grads_dtype", std::string(traits(largest.storage.grad).name)}};
  if (header.dynamic_scale) {
    values.insert(
        {{"loss_scale", "dynamic"}, {"initial_loss_scale", number_text(header.loss_scale)}});
  } else if (header.loss_scale != 1) {
    values["loss_scale"] = number_text(header.loss_scale);
  }
  take_recorded(draft, values, "steps");
  leave_moving_settings(draft, trace, header.groups);
  if (has_other_clipping(trace, header))
    draft.leave("clipping", Effect::update, "the job clips in another way than by one norm",
                {"clip_grad"});
  if (!trace.declared.declared().empty())
    draft.leave("variants", Effect::update, "the job departs from the rule's formula", {"variant"});
  if (trace.world_size > 1)
    draft.notes.push_back(fmt::format("the layout of its {} ranks is not taken; flags give one",
                                      with_commas(trace.world_size)));
}

void draft_from_checkpoint(const subject::CheckpointIndex& index, Draft& draft) {
  draft.inputs = index.files;
  std::vector<Hyperparameters> groups;
  bool is_scheduled = false;
  for (const subject::SavedGroup& group : index.groups) {
    groups.push_back(group.values);
    groups.back().lr = std::max(group.values.lr, group.peak_lr.value_or(0));
    is_scheduled = is_scheduled || groups.back().lr != group.values.lr;
    if (&group == &index.groups.front() && !group.foreign_keys.empty())
      draft.leave(group.foreign_keys.front(), Effect::update,
                  "the rule that the checkpoint is taken for has no such setting");
  }
  std::vector<TrainedTensor> tensors;
  for (const subject::SavedTensor& tensor : index.tensors) {
    if (!tensor.group) continue;
    // Where the state has only indices for names, its weight is another entry of the same shape.
    const auto holder = std::ranges::find_if(index.tensors, [&](const subject::SavedTensor& other) {
      return !other.group && other.weight() != nullptr && other.shape == tensor.shape;
    });
    const bool is_apart = tensor.weight() == nullptr && holder != index.tensors.end();
    tensors.push_back(
        {tensor.shape, *tensor.group,
         saved_storage(tensor, is_apart ? &*holder : nullptr, groups.at(*tensor.group).algorithm)});
  }
  take_recorded_state(draft, groups, tensors);
  if (draft.value_of("main_params_dtype") == "none")
    take_recorded(draft, {{"main_grads_dtype", draft.value_of("params_dtype")}}, "state");
  if (is_scheduled)
    draft.leave("schedule", Effect::schedule, "a checkpoint has the peak lr, but not its curve",
                {"lr_decay_style"});
  if (index.max_norm) {
    take_recorded(draft, {{"clip_grad", number_text(*index.max_norm)}}, "param_groups");
  } else {
    draft.leave("clipping", Effect::update, "the checkpoint does not say whether the job clips",
                {"clip_grad"});
  }
  if (index.is_state_sharded)
    take_recorded(draft,
                  {{"use_distributed_optimizer", "true"}, {"world", std::to_string(index.ranks)}},
                  "state");
}

}  // namespace

bool is_recorded_job(const std::filesystem::path& place) {
  const std::set<std::string> extensions{".pt", ".pth", ".bin", ".ckpt", ".safetensors"};
  std::error_code ignored;
  return std::filesystem::is_directory(place, ignored) ||
         extensions.contains(lowercase(place.extension().string()));
}

std::string draft_from_recorded_job(const std::filesystem::path& place, const std::string& python,
                                    Draft& draft) {
  if (subject::has_traces(place)) {
    draft_from_trace(place, draft);
    return "a trace";
  }
  if (std::error_code ignored;
      std::filesystem::is_directory(place, ignored) && !subject::is_checkpoint(place))
    throw InputError("it is a folder with no trace and no checkpoint");
  draft_from_checkpoint(subject::open_checkpoint(place, python)->index(), draft);
  return "a checkpoint";
}

}  // namespace optbench::importer
