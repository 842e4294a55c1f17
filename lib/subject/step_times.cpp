#include "lib/subject/step_times.h"

namespace optbench::subject {

void StepTimes::add(std::string_view phase, double duration) {
  for (size_t index = 0; index < kPhases.size(); ++index)
    phases.at(index) += kPhases.at(index) == phase ? duration : 0;
}

StepTimes time_on(backend::Backend& backend, const std::function<void()>& work) {
  constexpr std::string_view kPrefix = "optbench ";
  backend.start_timing();
  {
    const backend::ProfilerRange whole(backend, "optbench sample");
    work();
  }
  const std::vector<backend::TimedRange> ranges = backend.stop_timing();
  StepTimes times{ranges.at(0).seconds};
  for (const backend::TimedRange& range : ranges) {
    if (range.name.starts_with(kPrefix))
      times.add(range.name.substr(kPrefix.size()), range.seconds);
  }
  return times;
}

}  // namespace optbench::subject
