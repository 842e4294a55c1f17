// How a command runs its cases, as opposed to what the cases are.
#pragma once

#include <filesystem>
#include <functional>
#include <map>

#include "lib/comm/timeout_budget.h"
#include "lib/run/backend_choice.h"
#include "lib/run/case_result.h"
#include "lib/run/probe_cache.h"
#include "lib/step/trace/trace_writer.h"
#include "lib/subject/python/python_subject.h"

namespace optbench::run {

enum class NcclUse : uint8_t { where_possible, always, never };

struct RunOptions {
  // The folder of --trace. A single case records into it; several get a numbered folder each.
  std::filesystem::path trace;
  subject::IterationSet trace_steps;
  int jobs = 1;  // how many small cases run at a time
  // The results that --resume found, by case id. Under MPI, only rank 0's need be more than blanks.
  std::shared_ptr<const std::map<std::string, CaseResult>> resumed =
      std::make_shared<std::map<std::string, CaseResult>>();

  // The processes that an MPI launcher started, all of which run the same cases. If this is null,
  // a case's ranks are threads.
  comm::Group mpi_world;
  NcclUse nccl = NcclUse::never;
  comm::Seconds timeout = comm::kDefaultTimeout;
  // Where ranks write their short-lived checkpoints, so all ranks must see it. If it is empty, they
  // use the temporary folder, or under MPI the current one.
  std::filesystem::path checkpoint_folder;

  std::shared_ptr<ProbeCache> probes = std::make_shared<ProbeCache>();
  std::shared_ptr<subject::Interpreter> python = std::make_shared<subject::Interpreter>();

  // Tests lower this, to run a small case as one that has little room.
  subject::Copies most_copies = subject::Copies::state_and_gradients;
  // Tests put a stand-in for a GPU here.
  std::function<std::shared_ptr<backend::Backend>(const CaseConfig&)> make_backend =
      &run::make_backend;
};

}  // namespace optbench::run
