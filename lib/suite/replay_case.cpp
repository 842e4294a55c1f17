#include "lib/suite/replay_case.h"

#include <fmt/format.h>

#include "lib/core/errors.h"
#include "lib/core/group_json.h"

namespace optbench::suite {
namespace {

AxisValues recorded_values(const Hyperparameters& h) {
  const auto text = [](auto value) { return fmt::format("{}", value); };
  // The recorded gradients are already clipped.
  AxisValues values{{"model", "trace"},
                    {"clip_grad", "0"},
                    {"optimizer", name_of(h.algorithm)},
                    {"lr", text(h.lr)},
                    {"weight_decay", text(h.weight_decay)},
                    {"maximize", text(h.maximize)}};
  if (h.algorithm == Algorithm::sgd) {
    values.insert({{"sgd_momentum", text(h.momentum)},
                   {"sgd_dampening", text(h.dampening)},
                   {"sgd_nesterov", text(h.nesterov)}});
  } else {
    values.insert({{"adam_beta1", text(h.beta1)},
                   {"adam_beta2", text(h.beta2)},
                   {"adam_eps", text(h.eps)},
                   {"amsgrad", text(h.amsgrad)},
                   {"bias_correction", text(h.bias_correction)},
                   {"decoupled_weight_decay", text(h.decoupled_weight_decay)}});
  }
  return values;
}

}  // namespace

AxisValues with_recorded_defaults(AxisValues given, const subject::Replay& replay) {
  given.merge(recorded_values(replay.settings()));
  if (given.at("model") != "trace")
    throw InputError("a trace brings its own tensors, so it takes no --model");
  return given;
}

bool is_recorded_axis(const std::string& name) {
  return recorded_values({}).contains(name) ||
         recorded_values({.algorithm = Algorithm::sgd}).contains(name);
}

bool replays_every_format(const AxisLists& flags) {
  if (!flags.contains("grads") || flags.contains("subject")) return false;
  CaseConfig config;
  find_axis("grads")->domain.apply(config, flags.at("grads").front());
  return !config.trace.empty() && std::none_of(flags.begin(), flags.end(), [](const auto& flag) {
    return find_axis(flag.first)->section == "Formats";
  });
}

}  // namespace optbench::suite
