// The axes that say whose optimizer is tested.
#include <fmt/format.h>
#include <fmt/ranges.h>

#include "lib/core/errors.h"
#include "lib/core/text.h"
#include "lib/subject/faults/fault.h"
#include "lib/subject/python/python_subject.h"
#include "lib/suite/axes/axis_sections.h"
#include "lib/suite/axes/domains.h"

namespace optbench::suite {
namespace {

// The registry is read late, since a program may add to it in a static initialiser.
Domain subject_domain() {
  std::vector<std::string> names = subject::python_subject_names();
  names.insert(names.begin(), "optbench");
  for (const auto& entry : subject::registered_subjects()) names.push_back(entry.first);
  const auto canonical = [names](const std::string& text) {
    const std::filesystem::path file = subject::factory_file(text);
    std::error_code ignored;
    if (!file.empty() && !std::filesystem::is_regular_file(file, ignored))
      throw InputError(fmt::format("{} is not a file", quote(file.string())));
    if (text.ends_with(".py") || text.ends_with(".py:"))
      throw InputError(
          fmt::format("{} names no function; write it as FILE.py:FUNCTION", quote(text)));
    if (!file.empty()) return text;
    for (const std::string& name : names) {
      if (lowercase(text) == lowercase(name)) return name;
    }
    throw InputError(fmt::format("unknown subject {}; {}, or FILE.py:FUNCTION", quote(text),
                                 suggest(text, names)));
  };
  return {ValueType::text, fmt::format("{}, or FILE.py:FUNCTION", fmt::join(names, ", ")),
          canonical, STORE_IN(subject), names};
}

const subject::Fault* fault_named(const std::string& text) {
  std::vector<std::string> names;
  for (const subject::Fault& fault : subject::faults()) {
    const std::string name = lowercase(fault.name);
    if (name == lowercase(text) || name.substr(0, name.find('-')) == lowercase(text)) return &fault;
    names.push_back(fault.name);
  }
  throw InputError(fmt::format("unknown fault {}; {}", quote(text), suggest(text, names)));
}

Domain fault_domain() {
  return or_word("none", {ValueType::text, "B01 to B45, M01 to M05",
                          [](const std::string& text) { return fault_named(text)->name; },
                          [](CaseConfig& c, const std::string& v) { c.fault = fault_named(v); }});
}

Domain variant_domain() {
  Domain domain = or_word(
      "none",
      subset_domain(subject::variant_names(), [](CaseConfig& c, const std::vector<std::string>& v) {
        for (const std::string& name : v) c.variants.declare(name);
      }));
  domain.multiplies = false;
  return domain;
}

}  // namespace

std::vector<Axis> subject_axes() {
  const Spellings hyphenated{{"channels-last", "channels_last"}};
  return {
      {"subject", "subject", "optbench",
       "the optimizer under test; FILE.py:FUNCTION is a function that makes your own",
       subject_domain()},
      {"variant", "variant", "none",
       "the subject's deliberate departures from the formula; this list does not multiply",
       variant_domain()},
      {"memory_format", "memory", "contiguous",
       "memory layout of the subject's weights; strided has gaps, and mixed has transposed "
       "gradients",
       word_domain({"contiguous", "channels_last", "transposed", "strided", "mixed"},
                   STORE_IN(memory_format), hyphenated)},
      {"restart_memory_format", "restart", "none",
       "memory layout of the weights after a restart; the subject restarts from its checkpoint "
       "halfway",
       word_domain({"none", "contiguous", "channels_last", "transposed"},
                   STORE_IN(restart_memory_format), hyphenated)},
      {"fault", "fault", "none",
       "a known bug to plant; its check must then catch it, and the suite named faults has the "
       "settings that show each",
       fault_domain()},
  };
}

}  // namespace optbench::suite
