#include "lib/core/group_json.h"

#include <fmt/format.h>

#include "lib/core/errors.h"
#include "lib/core/text.h"

namespace optbench {

std::string name_of(Algorithm algorithm) { return algorithm == Algorithm::adam ? "adam" : "sgd"; }

Algorithm algorithm_named(const std::string& name) {
  const std::string word = lowercase(name);
  if (word != "adam" && word != "sgd")
    throw InputError(
        fmt::format("unknown optimizer {}; {}", quote(name), suggest(name, {"adam", "sgd"})));
  return word == "adam" ? Algorithm::adam : Algorithm::sgd;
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
  values.lr = number_at(group, "lr");
  values.weight_decay = number_at(group, "weight_decay");
  values.maximize = flag_at(group, "maximize", false);
  if (values.algorithm == Algorithm::sgd) {
    values.momentum = number_at(group, "momentum");
    values.dampening = number_at(group, "dampening", 0);
    values.nesterov = flag_at(group, "nesterov", false);
  } else {
    const Json betas = group.value("betas", Json());
    if (!betas.is_array() || betas.size() != 2)
      throw InputError(fmt::format("key 'betas' must be two numbers, not {}", excerpt(betas)));
    values.beta1 = number_at({{"betas", betas[0]}}, "betas");
    values.beta2 = number_at({{"betas", betas[1]}}, "betas");
    values.eps = number_at(group, "eps");
    values.decoupled_weight_decay = flag_at(group, "decoupled_weight_decay");
    values.amsgrad = flag_at(group, "amsgrad", false);
    values.bias_correction = flag_at(group, "bias_correction", true);
  }
  validate(values);
  return values;
}

}  // namespace optbench
