// Optimizers other than the library's, by the name that --subject takes.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <stdexcept>
#include <string>
#include <vector>

#include "lib/subject/run_settings.h"
#include "lib/subject/subject.h"

namespace optbench::subject {

// Thrown by a subject for a case that it cannot run. The case is skipped with this reason, unless
// the subject has already taken a step: then the case ends in an error.
class Unsupported : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

struct SubjectRequest {
  // The model's tensors, in the formats that the case asks for. The subject overwrites any format
  // that it chooses itself, and declares its arithmetic here. The records outlive the subject.
  std::vector<TensorRecord>& tensors;
  const RunSettings& recipe;
  int64_t steps = 0;
  uint64_t seed = 0;
  std::string backend;  // auto, cpu or cuda
  int threads = 1;
  int view_offset = 0;
  std::string memory_format;
  // Unless this is "none", the subject restarts from its checkpoint halfway through the run, with
  // its weights laid out in this memory format.
  std::string restart_memory_format;
  // The case is one of `bench`, so the subject should take the code paths that it would in
  // training.
  bool is_for_speed = false;
  // This instance is the one that is timed: it takes one step, and after that only repeat_step.
  bool is_timed = false;
};

// The name by which --subject means optbench's own optimizer library.
inline constexpr std::string_view kLibrarySubject = "optbench";

// What the subject of this name promises. It is known before the subject is made.
inline Promises promises_of(std::string_view subject) {
  return subject == kLibrarySubject ? Promises{.reference_bits = true, .asked_formats = true}
                                    : Promises{.own_norm = true};
}

using SubjectFactory = std::function<std::unique_ptr<Subject>(const SubjectRequest&)>;

// Makes `name` a value of --subject. Call this before the command line is read. It always returns
// true, so that it can initialise a static variable.
bool register_subject(const std::string& name, SubjectFactory factory);
const std::map<std::string, SubjectFactory>& registered_subjects();

}  // namespace optbench::subject
