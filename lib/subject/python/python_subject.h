// PyTorch optimizers, driven in a child process by tools/python/optbench/peer.
#pragma once

#include "lib/subject/foreign_subject.h"
#include "lib/subject/python/child_process.h"

namespace optbench::subject {

const std::vector<std::string>& python_subject_names();

// The file named in a subject such as "file.py:factory"; empty for any other subject.
std::filesystem::path factory_file(const std::string& subject);

bool is_python_subject(const std::string& subject);

// Importing PyTorch takes seconds, so one child serves case after case, until one ends in an error.
class Interpreter {
 public:
  explicit Interpreter(std::string program = "python3",
                       comm::Seconds timeout = comm::kDefaultTimeout)
      : program_(std::move(program)), timeout_(timeout) {}

  const std::string& program() const { return program_; }
  // The paths that decide which code is imported: the program's, PYTHONPATH, PYTHONHOME and cwd.
  std::string search_paths() const;
  // Another Interpreter of the same program, with a child process of its own.
  std::shared_ptr<Interpreter> another() const {
    return std::make_shared<Interpreter>(program_, timeout_);
  }
  // Throws Unsupported or ResourceError. The subject must not outlive the Interpreter.
  std::unique_ptr<Subject> make_subject(const std::string& name, const SubjectRequest& request);

 private:
  class Peer;

  std::string program_;
  comm::Seconds timeout_;
  std::unique_ptr<ChildProcess> child_;
  std::shared_ptr<CodeStamps> code_;  // the code that the child has loaded
};

}  // namespace optbench::subject
