// The one model of a case's outcome. The terminal and the JSON report are made from it, and a
// stored report is read back into it for the gate, the exports and --resume.
#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "lib/bench/timing.h"
#include "lib/subject/subject.h"
#include "lib/suite/case.h"
#include "lib/verify/findings.h"

namespace optbench::subject {
class Trace;
}  // namespace optbench::subject

namespace optbench::verify {
struct CheckpointHealth;
}  // namespace optbench::verify

namespace optbench::run {

using suite::Case;
using suite::CaseConfig;

using verify::Status;

// What became of a planted fault.
struct FaultOutcome {
  bool is_caught = false;          // by the check that is meant to catch it
  Status control = Status::error;  // of the same case with no fault
  bool usual_test_sees = false;    // a test of the first loss and norm alone would have failed
};

struct CaseResult {
  const Case* test = nullptr;
  Status status = Status::error;
  std::string reason;  // of any status but pass
  verify::Findings findings;
  verify::RunFacts facts;      // which decided the checks that ran; not stored
  suite::AxisValues resolved;  // the case's values, with "auto" and the like replaced if known
  std::optional<subject::SubjectDescription> tested;
  std::optional<std::string> digest;  // of the final state, where that is the same on every machine
  std::string repro;                  // a command that runs just this case
  std::filesystem::path trace;        // the folder that its steps are recorded into, if any
  double state_bytes_per_element = 0;        // on the fullest rank
  std::vector<size_t> allocated_bytes;       // by each rank's subject, on its back end
  const subject::Trace* recorded = nullptr;  // what `check` judged in place of a live run
  std::shared_ptr<const verify::CheckpointHealth> checkpoint;  // set if `check` judged one
  std::optional<FaultOutcome> fault;
  std::optional<bench::Timing> timing;
  // Tells a skip that ran, and could not answer its question, from one that its subject cannot run.
  bool has_no_verdict = false;
  bool started = true;
  bool is_saved = false;   // it was read from a report, and has only a part of its findings
  bool lost_rank = false;  // a rank hung, so the process must end without waiting for it
  double seconds = 0;
};

// Whether the case judged files, a trace or a checkpoint, and ran nothing.
bool is_of_files(const CaseResult& result);
// As "a trace of torch 2.13.0 AdamW" or "optbench on cpu (AMD EPYC, avx2)"; empty if not known.
std::string tested_text(const CaseResult& result);

// An exception's message, worded for a case's reason.
std::string cause_of(const std::exception& error);

// Applies the case's expected failures to its checks, and sets its status and reason from them.
void settle_verdict(CaseResult& result);
// Sets the status and the reason from the checks as they stand, with no regard to expectations.
void status_from_checks(CaseResult& result);

// How many cases ended in each way.
struct Summary {
  explicit Summary(const std::vector<CaseResult>& results);

  void add(Status status, bool has_warning, bool has_no_verdict);
  int64_t count(Status status) const { return counts.at(static_cast<size_t>(status)); }

  std::array<int64_t, 5> counts{};
  int64_t warned = 0;
  int64_t without_verdict = 0;
};

enum class ExitStatus : uint8_t { passed = 0, failed = 1, bad_input = 2, no_verdict = 3 };

// A failure outranks no verdict, and no verdict outranks a pass.
inline ExitStatus graver(ExitStatus first, ExitStatus second) {
  return first == ExitStatus::failed || second == ExitStatus::passed ? first : second;
}

ExitStatus exit_status(const Summary& summary, bool strict);

}  // namespace optbench::run
