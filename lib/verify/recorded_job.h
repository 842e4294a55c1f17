// A training job that the recorder has traced, as the checks see it.
#pragma once

#include "lib/step/trace/trace_source.h"
#include "lib/verify/check.h"
#include "lib/verify/check_table.h"
#include "lib/verify/job_faults.h"

namespace optbench::verify {

struct TraceOptions {
  bool with_reference = false;  // also hold the job to the reference's bits
  Allowances allowances = {};
};

// Makes an observer that reads a recorded job's files.
using MakeJobCheck = std::unique_ptr<Check>(const subject::TraceSource& source, JobFaults& faults);

struct RecordedJob {
  // The trace and the pool must outlive the job.
  RecordedJob(const subject::Trace& trace, ThreadPool& pool, const TraceOptions& options = {});

  // An observer that counts how much of the model the trace's last step holds.
  std::unique_ptr<Check> make_coverage_count() const;
  // Called after the checks of the steps have concluded. It judges the restarts and the log, which
  // lie between the steps, and adds all the job's faults and warnings to the findings.
  void conclude(Findings& findings);

  subject::TraceSource source;
  CheckSelection selection;
  JobFaults faults;
};

}  // namespace optbench::verify
