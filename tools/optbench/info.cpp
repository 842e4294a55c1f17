#include <fmt/format.h>
#include <fmt/ranges.h>

#include <iostream>

#include "lib/comm/mpi.h"
#include "lib/comm/nccl.h"
#include "lib/core/host/host.h"
#include "lib/core/text.h"
#include "lib/report/environment.h"
#include "tools/optbench/commands.h"

namespace optbench::cli {

run::ExitStatus info() {
  const report::Document environment = report::current_environment();
  const auto text = [&](const char* key) { return report::text_in(environment, key); };
  const auto line = [](std::string_view name, const std::string& value) {
    std::cout << fmt::format("{:<12}{}\n", name, printable(value));
  };
  for (const char* key : {"optbench", "compiler", "system", "processor"}) line(key, text(key));
  line("threads", environment.at("cores").dump());
  const std::vector<std::string> isas = environment.at("isas");
  line("isa", fmt::format("{}", fmt::join(isas, ", ")));
  line("memory", with_byte_unit(static_cast<double>(available_memory())) + " free");
  line("cuda build", text("cuda_build").empty() ? "none (CPU-only)" : text("cuda_build"));
  line("gpu", text("gpu").empty() ? "none: " + text("cuda_problem") : text("gpu"));
  for (const auto& [name, problem] :
       {std::pair{"mpi", comm::mpi_problem()}, {"nccl", comm::nccl_problem()}})
    line(name, problem.empty() ? "available" : "none: " + problem);
  return run::ExitStatus::passed;
}

}  // namespace optbench::cli
