// A few values of each tensor at one moment of a job, from which a restart's source is recognised.
#pragma once

#include "lib/step/trace/trace_file.h"

namespace optbench::subject {

struct Fingerprint {
  // The first and last values of an array, and its digest if the file has one.
  struct Ends {
    std::vector<float> values;
    std::string digest;
  };
  struct Tensor {
    Ends weight;
    Ends moment;  // the first moment; it has no values while it is still zero
  };

  Fingerprint(const TraceFile& file, TraceArray::When when);

  bool has_moments() const;

  std::map<std::string, Tensor> tensors;
  int world_size = 1;
  bool is_edited = false;
  std::optional<double> schedule_position;
};

// How a state that a job resumes with resembles an earlier one.
struct Likeness {
  int64_t score = 0;     // above 0 if most weights, or most moments, equal the earlier state's
  double closeness = 0;  // above 0 if the weights were trained along the same path
};

// `origin` is the state that `earlier`'s run began with. A weight that has not changed since then
// is no evidence, because a new run may begin with the same weight.
Likeness likeness_of(const Fingerprint& now, const Fingerprint& earlier, const Fingerprint& origin);

}  // namespace optbench::subject
