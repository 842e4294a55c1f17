#include "lib/workload/transformers_model.h"

#include <fmt/format.h>

#include "lib/core/errors.h"
#include "lib/core/text.h"

namespace optbench::workload {
namespace {

DeclaredRole declared_role(const Json& entry) {
  const bool is_input = entry.at("input");
  const bool is_output = entry.at("output");
  DeclaredRole role{.parallel = {.is_input = is_input, .is_tied = is_input && is_output},
                    .heads = entry.value("heads", int64_t{0}),
                    .is_lookup_table = entry.at("table"),
                    .is_embedding_or_output = is_input || is_output,
                    .unknown_style = entry.value("unknown_style", "")};
  ParallelRole& parallel = role.parallel;
  if (entry.contains("summed")) {
    parallel.partial = entry["summed"] == "always" ? ParallelRole::Partial::always
                                                   : ParallelRole::Partial::with_sequence_parallel;
  }
  if (!entry.contains("cut")) return role;
  parallel.dimension = entry["cut"];
  parallel.sections = entry.at("sections");
  const bool cuts_vocabulary =
      (role.is_embedding_or_output || role.is_lookup_table) && parallel.dimension == 0;
  parallel.split = cuts_vocabulary ? ParallelRole::Split::vocabulary : ParallelRole::Split::even;
  return role;
}

void add_declared(Model& model, const std::string& name, const Shape& shape,
                  const DeclaredRole& role) {
  if (std::ssize(model.tensors) == kMaxTensors)
    throw InputError(fmt::format("it has more than {} tensors", with_commas(kMaxTensors)));
  model.tensors.push_back(
      {.name = name, .shape = shape, .declared = std::make_shared<DeclaredRole>(role)});
}

// `experts.down_proj` becomes `experts.0.down_proj`, `experts.1.down_proj` and so on.
void add_unstacked(Model& model, const std::string& name, const Shape& stack, DeclaredRole role) {
  const size_t last_part = name.rfind('.') + 1;
  const Shape shape(stack.begin() + 1, stack.end());
  if (role.parallel.dimension > 0) {
    --role.parallel.dimension;
  } else {
    role.parallel.split = ParallelRole::Split::none;
  }
  for (int64_t expert = 0; expert < stack.front(); ++expert) {
    role.parallel.expert = expert;
    add_declared(model,
                 fmt::format("{}{}.{}", name.substr(0, last_part), expert, name.substr(last_part)),
                 shape, role);
  }
}

}  // namespace

Model described_model(const Json& description) {
  Model model;
  model.architecture = description.at("class").get<std::string>();
  for (const Json& entry : description.at("tensors")) {
    const auto name = entry.at("name").get<std::string>();
    const auto shape = entry.at("shape").get<Shape>();
    if (!entry.at("trained").get<bool>()) {
      model.left_out.push_back(name);
    } else if (entry.at("stacks_experts").get<bool>() && !shape.empty()) {
      add_unstacked(model, name, shape, declared_role(entry));
    } else {
      add_declared(model, name, shape, declared_role(entry));
    }
  }
  model.elements();  // refuses a size past the limit while its origin is at hand
  return model;
}

}  // namespace optbench::workload
