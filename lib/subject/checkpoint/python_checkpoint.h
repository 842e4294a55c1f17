// Other programs' checkpoints, which a child process reads with tools/python/optbench/checkpoints.
#pragma once

#include <memory>

#include "lib/step/checkpoint/checkpoint.h"

namespace optbench::subject {

class ChildProcess;

// Importing PyTorch takes seconds, so one child serves checkpoint after checkpoint.
class PythonReader {
 public:
  explicit PythonReader(std::string python) : python_(std::move(python)) {}

  // A child is started if the last is still in use. It dies with the thread that started it.
  std::unique_ptr<Checkpoint> open(const std::filesystem::path& place);

 private:
  std::string python_;
  std::shared_ptr<ChildProcess> child_;
};

}  // namespace optbench::subject
