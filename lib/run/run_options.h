#pragma once

#include <filesystem>
#include <functional>
#include <map>

#include "lib/comm/patience.h"
#include "lib/run/backend_choice.h"
#include "lib/run/case_result.h"
#include "lib/run/probe_cache.h"
#include "lib/step/trace/trace_writer.h"
#include "lib/subject/library_subject.h"
#include "lib/subject/python/python_subject.h"
#include "lib/subject/subject.h"

namespace optbench::suite {

enum class NcclUse : uint8_t { where_possible, always, never };

struct RunOptions {
  // One case records into it; several each get a numbered folder in it.
  std::filesystem::path trace;
  subject::IterationSet trace_steps;
  int jobs = 1;  // small cases at a time
  // Results that stand for their cases, by id. In a job, the other ranks' may be blank.
  std::shared_ptr<const std::map<std::string, CaseResult>> resumed =
      std::make_shared<std::map<std::string, CaseResult>>();

  // The ranks of an MPI job, which all make the same call. Null: a case's ranks are threads.
  comm::Group job;
  NcclUse nccl = NcclUse::never;
  comm::Seconds timeout = comm::kDefaultTimeout;
  // Where checkpoints over ranks are made for a moment; all ranks must see it. Empty: the temporary
  // folder, or in a job the current one.
  std::filesystem::path checkpoint_folder;

  std::shared_ptr<ProbeCache> probes = std::make_shared<ProbeCache>();
  std::shared_ptr<subject::Interpreter> python = std::make_shared<subject::Interpreter>();

  std::function<std::shared_ptr<backend::Backend>(const CaseConfig&)> make_backend =
      &suite::make_backend;
  // Puts another subject in front of the library's, in a case with no ranks.
  std::function<std::unique_ptr<subject::Subject>(std::unique_ptr<subject::Subject>)> wrap_subject;
  // In a case with ranks: changes what the library is given, but not what the checks use.
  std::function<comm::Group(comm::Group)> wrap_world;
  std::function<void(optim::GradientFinaliser&)> finalize_gradients;
  std::function<void(subject::LibrarySetup&, const comm::Mesh&)> change_setup;
  std::function<void(optim::ShardedStateDict&)> change_checkpoint;  // of a state dict
};

}  // namespace optbench::suite
