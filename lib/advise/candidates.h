// The formats that advice chooses among, and how they are spelt.
#pragma once

#include <optional>

#include "lib/advise/job.h"

namespace optbench::advise {

struct Candidate {
  enum class Standing : uint8_t {
    open,      // nothing speaks against it so far, but it has had no thorough trial
    safe,      // with the families that it keeps in fp32
    unsafe,    // and keeping some families in fp32 would not mend that
    unjudged,  // the evidence cannot show it to be safe
  };

  // The values of the axes for the master, the moments, their block and the rounding.
  suite::AxisValues formats;
  double unmixed_bytes = 0;  // for each weight, if no family is kept in fp32 for its error
  bool has_lossy_moments = false;
  bool has_lossy_weights = false;
  bool is_present = false;  // the job has these formats now

  Standing standing = Standing::open;
  std::vector<size_t> in_fp32;  // families, ascending
  double bytes = 0;             // for each weight, with those in fp32
  // The largest update error of any family, and of those that are not kept in fp32.
  std::optional<double> unmixed_error;
  std::optional<double> error;
  std::string reason;  // why it is not safe, or not without keeping families in fp32

  bool is_lossless() const { return !has_lossy_moments && !has_lossy_weights; }
};

// Every distinct way to store the job's state, the cheapest first. Each keeps in fp32 the families
// that cannot be judged.
std::vector<Candidate> candidates_for(const Job& job);

// The candidate's formats, with the axes that keep its families in fp32.
suite::AxisValues mixed_formats(const Job& job, const Candidate& candidate);

// Formats as flags for `run`. No word needs quotes.
std::string flags_of(const Job& job, const suite::AxisValues& formats);

}  // namespace optbench::advise
