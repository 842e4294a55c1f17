#include "lib/subject/foreign_subject.h"

#include "lib/subject/scalar_subject.h"

namespace optbench::subject {
namespace {

std::map<std::string, SubjectFactory>& subject_registry() {
  static std::map<std::string, SubjectFactory> subjects{
      {"scalar", [](const SubjectRequest& request) { return make_scalar_subject(request, {}); }}};
  return subjects;
}

}  // namespace

bool register_subject(const std::string& name, SubjectFactory factory) {
  subject_registry()[name] = std::move(factory);
  return true;
}

const std::map<std::string, SubjectFactory>& registered_subjects() { return subject_registry(); }

}  // namespace optbench::subject
