// A training job that the recorder has traced, as the checks see it.
#pragma once

#include "lib/step/trace/trace_source.h"
#include "lib/verify/check.h"
#include "lib/verify/check_table.h"
#include "lib/verify/gradient/gradient_scale.h"
#include "lib/verify/gradient/step_ledger.h"
#include "lib/verify/job_faults.h"
#include "lib/verify/lost_updates.h"

namespace optbench::verify {

struct TraceOptions {
  bool with_reference = false;  // also hold the job to the reference's bits
  Allowances allowances = {};
};

struct RecordedJob {
  // The pool must outlive the job.
  RecordedJob(subject::Trace recorded, ThreadPool& pool, const TraceOptions& options = {});

  // Called after the checks of the steps have concluded. It judges the restarts and the log, which
  // lie between the steps, and adds all the job's faults and warnings to the findings.
  void conclude(Findings& findings);

  subject::Trace trace;
  subject::TraceSource source;
  CheckSelection selection;
  JobFaults faults;
  RecentLedgers ledgers;
  LostUpdates lost_updates;
  // By step: the norm of the whole gradient as the optimizer used it, where the trace gives that.
  UsedNorms used_norms;
};

// A check that reads a recorded job's files as well as its steps. What it puts into the job's
// faults reaches the findings in RecordedJob::conclude.
class JobCheck : public Check {
 public:
  explicit JobCheck(RecordedJob& job) : source_(job.source), faults_(job.faults) {}
  void conclude(Findings& /*findings*/) const override {}

 protected:
  const subject::TraceSource& source_;
  JobFaults& faults_;
};

}  // namespace optbench::verify
