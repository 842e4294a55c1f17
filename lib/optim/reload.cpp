// Reloads an Optimizer's weights from a model's state dict, whose keys may have prefixes.
#include <fmt/format.h>

#include <set>

#include "kernels/codecs.h"
#include "lib/core/errors.h"
#include "lib/core/host/ieee_mode.h"
#include "lib/core/text.h"
#include "lib/optim/engine.h"
#include "lib/optim/optimizer.h"
#include "lib/optim/state_access.h"

namespace optbench::optim {
namespace {

std::string_view without_wrappers(std::string_view name) {
  constexpr std::string_view kWrapper = "module.";
  while (name.starts_with(kWrapper)) name.remove_prefix(kWrapper.size());
  return name;
}

// Finds the key that equals the parameter's name, or else the only key that ends in ".NAME".
// Megatron matches any substring, under which "1.w" would also take "h.11.w".
ModelStateDict::const_iterator entry_for(const ModelStateDict& model, const Parameter& parameter) {
  const std::string name(without_wrappers(parameter.name));
  for (const std::string& key : {parameter.name, name}) {
    if (const auto exact = model.find(key); exact != model.end()) return exact;
  }
  const std::string suffix = "." + name;
  auto found = model.end();
  for (auto entry = model.begin(); entry != model.end(); ++entry) {
    if (!entry->first.ends_with(suffix)) continue;
    if (found != model.end()) {
      throw InputError(fmt::format("parameter {} matches both {} and {}", quote(parameter.name),
                                   quote(found->first), quote(entry->first)));
    }
    found = entry;
  }
  if (found == model.end())
    throw InputError(
        fmt::format("the state dict has no weights for parameter {}", quote(parameter.name)));
  return found;
}

}  // namespace

void Optimizer::reload_model_params(const ModelStateDict& model) {
  const IeeeMode ieee;
  std::vector<const ModelWeights*> sources;
  std::set<std::string_view> used;
  for (const ManagedTensor* tensor : engine_->tensors) {
    const auto& [key, weights] = *entry_for(model, tensor->parameter);
    if (!used.insert(key).second)
      throw InputError(fmt::format("two parameters match {}", quote(key)));
    if (weights.shape != tensor->parameter.shape ||
        std::ssize(weights.values) != tensor->work.length) {
      throw InputError(fmt::format("{} has shape {} and {} values, but parameter {} has shape {}",
                                   quote(key), to_text(weights.shape), weights.values.size(),
                                   quote(tensor->parameter.name),
                                   to_text(tensor->parameter.shape)));
    }
    sources.push_back(&weights);
  }
  for (size_t index = 0; index < sources.size(); ++index) {
    ManagedTensor& tensor = *engine_->tensors[index];
    if (tensor.storage.has(Slot::master) && !tensor.storage.format(Slot::master).split) {
      StateAccess(engine_->backend(), tensor).adopt_master(source_of(sources[index]->values));
    } else {
      // With a split master or none, the parameter is the only place for the weights, and it must
      // not change yet. So they wait on the host, at 4 bytes each, until a step updates them.
      tensor.pending_weights = sources[index]->values;
      // Until the next update stores them, they read as the master, so they must be its values.
      if (const kernels::Codec codec = tensor.work.formats.master; codec == kernels::Codec::kahan) {
        for (float& weight : tensor.pending_weights)
          weight = join_master(codec, split_master(codec, weight));
      }
    }
  }
}

}  // namespace optbench::optim
