#include "lib/optim/progress_metadata.h"

#include <fmt/format.h>

#include "lib/core/group_json.h"
#include "lib/core/io/json.h"

namespace optbench::optim {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(ScalerState, scale, growth_tracker, hysteresis_tracker)

Metadata metadata_of(const Progress& progress) {
  Json groups = Json::array();
  for (const ParamGroup& group : progress.param_groups) {
    groups.push_back(to_json(group.values));
    groups.back().update(
        {{"min_lr", group.min_lr}, {"lr_mult", group.lr_mult}, {"wd_mult", group.wd_mult}});
  }
  Json tensors = Json::object();
  for (const auto& [name, tensor] : progress.tensors) {
    tensors[name] = {
        {"group", tensor.group}, {"formats", tensor.formats}, {"step", tensor.step.value()}};
  }
  // Not to_json_text, which replaces invalid UTF-8: such a name would no longer match on loading.
  Metadata metadata{{"param_groups", groups.dump()},
                    {"params", tensors.dump()},
                    {"applied_steps", std::to_string(progress.applied_steps)},
                    {"seeds", Json(progress.seeds).dump()}};
  if (progress.common_step) metadata[kCommonStepKey] = std::to_string(*progress.common_step);
  if (progress.grad_scaler) metadata["grad_scaler"] = Json(*progress.grad_scaler).dump();
  return metadata;
}

Progress progress_from(const Metadata& metadata) {
  const auto json = [&](const std::string& key) {
    const auto found = metadata.find(key);
    return found == metadata.end() ? Json()
                                   : parse_json(found->second, fmt::format("key '{}'", key));
  };
  Progress progress;
  for (const Json& group : json("param_groups")) {
    progress.param_groups.push_back({hyperparameters_from(group, Algorithm::adam),
                                     group.at("min_lr"), group.at("lr_mult"), group.at("wd_mult")});
  }
  const Json tensors = json("params");
  for (auto tensor = tensors.begin(); tensor != tensors.end(); ++tensor) {
    progress.tensors[tensor.key()] = {tensor->at("group"), tensor->at("formats"),
                                      tensor->at("step").get<int64_t>()};
  }
  if (const Json step = json(kCommonStepKey); !step.is_null())
    progress.common_step = step.get<int64_t>();
  progress.applied_steps = json("applied_steps");
  progress.seeds = json("seeds").get<std::vector<uint64_t>>();
  if (const Json scaler = json("grad_scaler"); !scaler.is_null())
    progress.grad_scaler = scaler.get<ScalerState>();
  return progress;
}

}  // namespace optbench::optim
