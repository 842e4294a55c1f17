#pragma once

#include <memory>

#include "lib/subject/drive/rank_run.h"
#include "lib/verify/check.h"

namespace optbench::verify {

struct Resumption {
  // Saves the subject and loads a fresh one, perhaps under another layout. It is collective.
  std::function<std::unique_ptr<subject::RankSubject>()> make_copy;
  // Whether the copy's sums of gradients have the same order as the subject's.
  bool sums_alike = true;
};

// `resume` over ranks: halfway, a copy is loaded and goes on beside the subject. Their logical
// states are compared then, and at the end.
std::unique_ptr<Check> make_reshard_check(subject::RankRun& run, const subject::Holdings& holdings,
                                          const subject::RankSubject& subject,
                                          Resumption resumption);

}  // namespace optbench::verify
