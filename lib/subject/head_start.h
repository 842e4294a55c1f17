#pragma once

namespace optbench::subject {

// Before each timed step a GPU gets this much copying to do, whoever the subject is. The host
// queues the step meanwhile, as it would during a backward pass.
inline constexpr double kHeadStartSeconds = 0.010;

}  // namespace optbench::subject
