#include "lib/suite/selection.h"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <fnmatch.h>

#include <algorithm>
#include <set>
#include <utility>

#include "lib/core/errors.h"
#include "lib/core/hasher.h"
#include "lib/core/text.h"
#include "lib/subject/python/model_builder.h"
#include "lib/subject/python/python_subject.h"
#include "lib/suite/case_plan.h"
#include "lib/suite/replay_case.h"
#include "lib/suite/timed_checks.h"

namespace optbench::suite {
namespace {

// `upper` wins, also where its shorthand covers an axis that `lower` names.
AxisLists overlay(AxisLists lower, const AxisLists& upper) {
  for (const auto& entry : upper) {
    for (const std::string& covered : find_axis(entry.first)->sets) lower.erase(covered);
  }
  for (const auto& [name, values] : upper) lower[name] = values;
  return lower;
}

// A recipe replaces a suite's single values, and leaves alone what the suite varies.
AxisLists with_recipe(const Suite& suite, const AxisLists& recipe) {
  AxisLists varied = suite.shared;
  std::erase_if(varied, [](const auto& entry) { return entry.second.size() == 1; });
  return overlay(overlay(suite.shared, recipe), varied);
}

// Counts without copying a list, so that too many cases cost nothing.
size_t count_of(const std::vector<const AxisLists*>& layers) {
  std::map<std::string, size_t> sizes;
  for (const AxisLists* layer : layers) {
    for (const auto& entry : *layer) {
      for (const std::string& covered : find_axis(entry.first)->sets) sizes.erase(covered);
    }
    for (const auto& [name, values] : *layer) sizes[name] = values.size();
  }
  size_t count = 1;
  for (const auto& entry : sizes) count = std::min(count * entry.second, kMaxCases + 1);
  return count;
}

// In the table's order, the last axis fastest. A shorthand precedes the axes that refine it.
std::vector<AxisValues> product_of(const AxisLists& lists) {
  std::vector<AxisValues> points(1);
  for (const Axis& axis : axes()) {
    const auto list = lists.find(axis.name);
    if (list == lists.end()) continue;
    std::vector<AxisValues> extended;
    for (const AxisValues& point : points) {
      for (const std::string& value : list->second) {
        AxisValues& next = extended.emplace_back(point);
        for (const std::string& name : axis.targets()) next[name] = value;
      }
    }
    points = std::move(extended);
  }
  return points;
}

bool matches(const ExpectedFailure& expected, const AxisValues& values) {
  return std::ranges::all_of(expected.when, [&](const auto& condition) {
    return std::ranges::any_of(condition.second, [&](const std::string& value) {
      return std::ranges::all_of(find_axis(condition.first)->targets(),
                                 [&](const std::string& name) { return values.at(name) == value; });
    });
  });
}

// Where no gradients were chosen, drift is judged on heavy-tailed ones too, and so is expected to
// fail if it would on those.
bool applies(const ExpectedFailure& expected, const Case& test) {
  AxisValues heavy_tailed = test.values;
  heavy_tailed["grads"] = kHeavyTailedGrads;
  return matches(expected, test.values) ||
         (expected.check == "drift" && !test.chose_grads && matches(expected, heavy_tailed));
}

// Keeps only the cases of the shard that `text` names, such as "2/5", and records the others' ids.
void keep_shard(const std::string& text, Selection& selection) {
  const std::vector<std::string> parts = split(text, '/');
  Shard& shard = selection.shard.emplace(
      Shard{parse_unsigned(parts.front()).value_or(0), parse_unsigned(parts.back()).value_or(0)});
  if (parts.size() != 2 || shard.index < 1 || shard.index > shard.count ||
      shard.count > kMostShards)
    throw InputError(fmt::format("--shard: {} is not I/N, with I from 1 to N and N up to {}",
                                 quote(text), with_commas(kMostShards)));
  Hasher hash;
  size_t position = 0;
  // In turns, so that each shard has its share of a suite's slow cases.
  for (Case& test : std::exchange(selection.cases, {})) {
    hash.add(std::as_bytes(std::span(test.id.c_str(), test.id.size() + 1)));
    if (position++ % shard.count == shard.index - 1) {
      selection.cases.push_back(std::move(test));
    } else {
      shard.others.push_back(test.id);
    }
  }
  shard.sweep = hash.hex();
}

class Selector {
 public:
  explicit Selector(const Request& request)
      : filters_(request.filters),
        flags_(parse_flags(request)),
        is_timed_(request.is_timed),
        build_(subject::model_builder(request.python)) {
    if (!request.recipe) return;
    const ImportedRecipe& recipe = selection_.recipe.emplace(*request.recipe);
    selection_.inputs = recipe.inputs;
    for (const ImportedValue& taken : recipe.taken) recipe_[taken.axis] = {taken.value};
  }

  void add(const Suite& suite) {
    const auto [earlier, is_new] = files_.emplace(suite.name, suite.file);
    if (!is_new && earlier->second != suite.file) {
      throw InputError(
          fmt::format("two suites are named {}; give one another 'name'", quote(suite.name)));
    }
    if (!suite.file.empty()) selection_.inputs.push_back(suite.file);
    const AxisLists shared = with_recipe(suite, recipe_);
    for (const AxisLists& product : suite.products)
      count_ += count_of({&shared, &product, &flags_});
    if (count_ > kMaxCases)
      throw InputError(
          fmt::format("the lists multiply to more than {} cases", with_commas(kMaxCases)));
    for (const AxisLists& product : suite.products) {
      for (AxisValues& point : product_of(overlay(overlay(shared, product), flags_))) {
        // Like a model, a trace that cannot be read is bad input.
        const ReplayPointer replay = replay_of(point);
        try {
          point = with_world_applied(point);
          if (replay) point = with_recorded_defaults(point, *replay);
          if (replay && replays_every_format(flags_))
            point = without_unused_formats(point, config_of(with_defaults(point)));
        } catch (const InputError& error) {
          ++selection_.dropped[error.what()];
          continue;
        }
        add_case(suite, point, replay);
      }
    }
    int most = 1;
    for (const Case& test : candidates_) most = std::max(most, test.config.fewest_microbatches());
    for (Case& test : std::exchange(candidates_, {})) settle(std::move(test), most);
  }

  Selection finish() {
    if (ids_.empty()) {
      std::vector<std::string> reasons;
      for (const auto& entry : selection_.dropped) reasons.push_back(entry.first);
      throw InputError(fmt::format("impossible combination: {}", fmt::join(reasons, "; ")));
    }
    return std::move(selection_);
  }

 private:
  using ModelPointer = std::shared_ptr<const workload::Model>;
  using ReplayPointer = std::shared_ptr<const subject::Replay>;

  ReplayPointer replay_of(const AxisValues& point) {
    CaseConfig config;
    if (point.contains("grads")) find_axis("grads")->domain.apply(config, point.at("grads"));
    if (config.trace.empty()) return nullptr;
    ReplayPointer& replay = replays_[config.trace];
    if (replay) return replay;
    replay = std::make_shared<subject::Replay>(config.trace);
    const std::vector<std::filesystem::path>& inputs = replay->model()->inputs;
    selection_.inputs.insert(selection_.inputs.end(), inputs.begin(), inputs.end());
    return replay;
  }

  void add_case(const Suite& suite, const AxisValues& given, const ReplayPointer& replay) {
    const AxisValues values = with_defaults(given);
    Case next;
    next.chose_grads = given.contains("grads");
    next.chose_clipping = given.contains("clip_grad");
    next.suite = suite.name;
    next.suite_argument = suite.file.empty() ? suite.name : suite.file.string();
    for (const auto& flag : flags_) {
      const std::vector<std::string>& covered = find_axis(flag.first)->sets;
      next.flagged.insert(covered.begin(), covered.end());
      next.flagged.insert(flag.first);
    }
    for (const auto& entry : recipe_) next.flagged.insert(entry.first);
    if (!asked_.insert(id_of(suite.name, values)).second) return;
    // A model that cannot be read is bad input, not a combination to drop.
    const ModelPointer whole = replay ? replay->model() : whole_model(suite, values.at("model"));
    try {
      next.config = config_of(values);
      next.model = next.config.layers == 0 ? whole : trimmed_model(*whole, next.config);
      next.config.replay = replay;
      next.steps = steps_of(next.config, next.model->elements());
      next.values = values;
      if (is_timed_) prepare_for_timing(next);
      next.warnings = plan_case(next.config, *next.model, next.steps).warnings;
    } catch (const InputError& error) {
      ++selection_.dropped[error.what()];
      return;
    }
    if (replay)
      next.warnings.insert(next.warnings.end(), replay->warnings().begin(),
                           replay->warnings().end());
    if (replay && next.steps > replay->steps())
      next.warnings.push_back(fmt::format("the gradients are resampled from {}",
                                          counted(replay->steps(), "recorded step")));
    if (const std::optional<ImportedRecipe>& recipe = selection_.recipe) {
      next.warnings.insert(next.warnings.end(), recipe->warnings.begin(), recipe->warnings.end());
      next.why_no_verdict = recipe->why_no_verdict();
    }
    if (const auto file = subject::factory_file(next.config.subject); !file.empty())
      selection_.inputs.push_back(file);
    for (const Axis& axis : axes()) {
      if (axis.matters == nullptr || axis.matters(next.config) ||
          values.at(axis.name) == axis.fallback || recipe_.contains(axis.name))
        continue;
      next.warnings.push_back(
          fmt::format("{} has no effect with these settings", flag_of(axis.name)));
    }
    std::ranges::copy_if(suite.expected_failures, std::back_inserter(next.expected_failures),
                         [&](const ExpectedFailure& expected) {
                           return applies(expected, next) &&
                                  (!is_timed_ || next.config.checks.names.contains(expected.check));
                         });
    if (is_timed_ && !given.contains("model"))
      next.warnings.emplace_back(
          "the default model is so small that fixed costs are most of its time; try --model gpt2");
    candidates_.push_back(std::move(next));
  }

  // The id has the microbatches wherever the layout does not imply them, however they were chosen,
  // so that it always stands for the same gradients.
  void settle(Case test, int microbatches_if_auto) {
    int& count = test.config.distributed.microbatches;
    if (count == 0) count = microbatches_if_auto;
    test.values["microbatches"] =
        count == test.config.fewest_microbatches() ? "auto" : std::to_string(count);
    test.id = id_of(test.suite, test.values);
    if (ids_.insert(test.id).second && passes_filters(test.id))
      selection_.cases.push_back(std::move(test));
  }

  ModelPointer whole_model(const Suite& suite, const std::string& name) {
    ModelPointer& model = models_[{name, 0}];
    if (model) return model;
    try {
      model = std::make_shared<workload::Model>(workload::load_model(name, build_));
    } catch (const InputError& error) {
      std::string origin = printable(suite.file.string()) + ": key 'model'";
      if (recipe_.contains("model")) origin = printable(selection_.recipe->file.string());
      if (flags_.contains("model")) origin = "--model";
      throw InputError(fmt::format("{}: {}", origin, error.what()));
    }
    selection_.inputs.insert(selection_.inputs.end(), model->inputs.begin(), model->inputs.end());
    return model;
  }

  ModelPointer trimmed_model(const workload::Model& whole, const CaseConfig& config) {
    ModelPointer& model = models_[{config.model, config.layers}];
    if (!model)
      model = std::make_shared<workload::Model>(workload::first_layers(whole, config.layers));
    if (model->elements() == 0) throw InputError("the layers that are kept have no elements");
    return model;
  }

  bool passes_filters(const std::string& id) const {
    return filters_.empty() || std::ranges::any_of(filters_, [&](const std::string& glob) {
             return glob == id || fnmatch(glob.c_str(), id.c_str(), 0) == 0;
           });
  }

  std::vector<std::string> filters_;
  AxisLists flags_;
  AxisLists recipe_;
  bool is_timed_;
  workload::ModelBuilder build_;
  size_t count_ = 0;
  std::map<std::string, std::filesystem::path> files_;  // by suite name
  std::map<std::pair<std::string, int64_t>, ModelPointer> models_;
  std::map<std::string, ReplayPointer> replays_;
  std::set<std::string> asked_;
  std::vector<Case> candidates_;  // of the current suite
  std::set<std::string> ids_;     // of the possible cases
  Selection selection_;
};

}  // namespace

AxisLists parse_flags(const Request& request) {
  AxisLists flags;
  for (const auto& [name, items] : request.flags) {
    const Axis* axis = find_axis(name);
    if (axis == nullptr)
      throw InputError(
          fmt::format("unknown axis {}; {}", quote(name), suggest(name, axis_names())));
    try {
      flags[axis->name] = parse_values(*axis, items);
    } catch (const InputError& error) {
      throw InputError(fmt::format("{}: {}", flag_of(axis->name), error.what()));
    }
  }
  return flags;
}

Request or_defaults(Request request) {
  if (request.suites.empty() && !request.recipe)
    request.flags.emplace("optimizer", std::vector<std::string>{"adam"});
  return request;
}

Selection select_cases(const Request& request) {
  Selector selector(request);
  for (const std::string& name : request.suites) selector.add(load_suite(name));
  if (request.suites.empty() && replays_every_format(parse_flags(request))) {
    selector.add(load_suite("formats"));
  } else if (request.suites.empty()) {
    selector.add(request.flags.empty() && !request.recipe
                     ? load_suite(request.is_timed ? "speed" : "quick")
                     : Suite{"custom", {}, {}, {}, {AxisLists{}}, {}});
  }
  Selection selection = selector.finish();
  if (request.shard) keep_shard(*request.shard, selection);
  return selection;
}

}  // namespace optbench::suite
