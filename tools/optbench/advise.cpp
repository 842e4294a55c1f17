#include <fmt/format.h>

#include <iostream>

#include "lib/core/errors.h"
#include "lib/core/host/ieee_mode.h"
#include "lib/core/text.h"
#include "lib/report/terminal/advice_report.h"
#include "lib/subject/checkpoint/open_checkpoint.h"
#include "tools/optbench/commands.h"
#include "tools/optbench/output.h"

namespace optbench::cli {
namespace {

advise::Evidence evidence_for(const AdviseArguments& arguments) {
  if (!arguments.evidence) {
    advise::Evidence none;
    none.description = arguments.from.file
                           ? fmt::format("only the settings in {}", quote(*arguments.from.file))
                           : "only the flags";
    return none;
  }
  const std::string& place = *arguments.evidence;
  if (std::error_code ignored; !std::filesystem::exists(place, ignored))
    throw InputError(fmt::format("{} does not exist", quote(place)));
  return subject::is_checkpoint(place)
             ? advise::evidence_of_checkpoint(place, arguments.subject_python)
             : advise::evidence_of_trace(place);
}

suite::Request request_for(const AdviseArguments& arguments) {
  suite::Request request = arguments.request;
  request.python = arguments.subject_python;
  // The evidence has the tensors, so the recipe need not give a model that optbench can build.
  if (arguments.evidence) request.flags.emplace("model", std::vector<std::string>{"tiny"});
  request = with_imported_recipe(request, arguments.from, /*is_planned=*/true);
  request.flags = arguments.request.flags;
  return request;
}

}  // namespace

run::ExitStatus recommend(const AdviseArguments& arguments) {
  const IeeeMode ieee;
  const suite::Request request = request_for(arguments);
  const advise::Job job(request, evidence_for(arguments));
  suite::Selection selection;
  selection.recipe = request.recipe;
  std::vector<std::filesystem::path> inputs = job.evidence.model.inputs;
  if (request.recipe)
    inputs.insert(inputs.end(), request.recipe->inputs.begin(), request.recipe->inputs.end());
  std::optional<report::Destination> destination;
  if (arguments.json) destination.emplace(*arguments.json, inputs);

  std::optional<advise::Advice> advice;
  if (!job.families.empty()) advice = advise::advice_for(job);
  (destination ? text_stream(*destination) : std::cout)
      << report::advice_text(job, advice) << std::flush;
  const auto status = advice ? run::ExitStatus::passed : run::ExitStatus::no_verdict;
  if (!destination) return status;
  return save_result(*destination, report::advice_json(job, advice, selection), status);
}

}  // namespace optbench::cli
