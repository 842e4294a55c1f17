#include "lib/core/group_json.h"

#include <fmt/format.h>

#include "lib/core/errors.h"
#include "lib/core/text.h"

namespace optbench {

std::string name_of(Algorithm algorithm) { return algorithm == Algorithm::adam ? "adam" : "sgd"; }

Algorithm algorithm_named(const std::string& name) {
  if (name != "adam" && name != "sgd")
    throw InputError(
        fmt::format("unknown optimizer {}; {}", quote(name), suggest(name, {"adam", "sgd"})));
  return name == "adam" ? Algorithm::adam : Algorithm::sgd;
}

Json to_json(const Hyperparameters& values) {
  Json group{{"optimizer", name_of(values.algorithm)},
             {"lr", values.lr},
             {"weight_decay", values.weight_decay},
             {"maximize", values.maximize}};
  if (values.algorithm == Algorithm::sgd) {
    group.update({{"momentum", values.momentum},
                  {"dampening", values.dampening},
                  {"nesterov", values.nesterov}});
  } else {
    group.update({{"betas", {values.beta1, values.beta2}},
                  {"eps", values.eps},
                  {"decoupled_weight_decay", values.decoupled_weight_decay},
                  {"amsgrad", values.amsgrad},
                  {"bias_correction", values.bias_correction}});
  }
  return group;
}

Hyperparameters hyperparameters_from(const Json& group, Algorithm algorithm) {
  Hyperparameters values;
  values.algorithm = algorithm_named(group.value("optimizer", name_of(algorithm)));
  values.lr = group.at("lr");
  values.weight_decay = group.at("weight_decay");
  values.maximize = group.value("maximize", false);
  if (values.algorithm == Algorithm::sgd) {
    values.momentum = group.at("momentum");
    values.dampening = group.value("dampening", 0.0);
    values.nesterov = group.value("nesterov", false);
  } else {
    values.beta1 = group.at("betas").at(0);
    values.beta2 = group.at("betas").at(1);
    values.eps = group.at("eps");
    values.decoupled_weight_decay = group.at("decoupled_weight_decay");
    values.amsgrad = group.value("amsgrad", false);
    values.bias_correction = group.value("bias_correction", true);
  }
  validate(values);
  return values;
}

}  // namespace optbench
