// Optimizers other than the library's, by the name that --subject takes.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <stdexcept>
#include <string>
#include <vector>

#include "lib/subject/recipe.h"
#include "lib/subject/subject.h"

namespace optbench::subject {

// What a subject cannot do. Its case is skipped, with this reason; but once the subject has taken a
// step, it is an error.
class Unsupported : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

struct SubjectRequest {
  // With the formats that the case asks for. The subject replaces those that it chooses itself, and
  // declares its arithmetic. They outlive it.
  std::vector<TensorRecord>& tensors;
  const Recipe& recipe;
  int64_t steps = 0;
  uint64_t seed = 0;
  std::string backend;  // auto, cpu or cuda
  int threads = 1;
  int view_offset = 0;
  std::string memory_format;
  // Unless it is "none", the job restarts halfway from its checkpoint, with its weights in this
  // one.
  std::string restart_memory_format;
  bool is_for_speed = false;  // so it takes the paths that it would in training
  bool is_timed = false;      // it takes one step, and then only repeats it
};

using SubjectFactory = std::function<std::unique_ptr<Subject>(const SubjectRequest&)>;

// Call it before the command line is read, as in a static initialiser. It gives true.
bool register_subject(const std::string& name, SubjectFactory factory);
const std::map<std::string, SubjectFactory>& registered_subjects();

}  // namespace optbench::subject
