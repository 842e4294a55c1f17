#include "lib/subject/python/model_builder.h"

#include <fmt/format.h>

#include "lib/core/errors.h"
#include "lib/core/text.h"
#include "lib/subject/python/child_process.h"
#include "lib/subject/python/package_command.h"
#include "lib/workload/transformers_model.h"

namespace optbench::subject {
namespace {

Json answer_of_builder(ChildProcess& child, const std::string& request, const std::string& doing) {
  Json answer = parse_json_object(child.ask(request, comm::kDefaultTimeout, doing), "the answer");
  if (answer.contains("refused")) throw InputError(printable(answer["refused"].get<std::string>()));
  return answer;
}

std::unique_ptr<ChildProcess> started_builder(const std::string& python) {
  auto child = std::make_unique<ChildProcess>(
      package_command(python, "from optbench.models.server import serve\nserve()"), "Python");
  try {
    answer_of_builder(*child, "{}", "at its start");
  } catch (const ResourceError& error) {
    throw InputError(
        fmt::format("{}. Install Python 3.10 or later and run `pip install torch transformers`, or "
                    "name another Python with --subject-python",
                    error.what()));
  }
  return child;
}

}  // namespace

workload::ModelBuilder model_builder(const std::string& python) {
  const auto child = std::make_shared<std::unique_ptr<ChildProcess>>();
  return [python, child](const std::string& config) {
    if (!*child) *child = started_builder(python);
    return workload::described_model(answer_of_builder(**child, R"({"config": )" + config + "}",
                                                       "while transformers built the model"));
  };
}

}  // namespace optbench::subject
