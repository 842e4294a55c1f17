// The backward passes of one recorded step on all its ranks, matched with the gradients that the
// optimizer got.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "lib/step/trace/ledger_file.h"
#include "lib/step/trace/trace_file.h"

namespace optbench::verify {

// What one backward pass on one rank added to a tensor's gradient.
struct PassTerm {
  int rank = 0;
  int64_t pass = 0;
  double share = 1;  // 1 / n if n ranks compute this same gradient
  const subject::Probes* values = nullptr;
};

// All that the passes on a group of ranks added to one tensor's gradient.
struct PassSum {
  std::vector<PassTerm> terms;
  size_t probes = 0;  // that every term has
  int64_t ranks = 0;  // those that have terms
  // A rank's terms may equal other ranks' by design, as under tensor parallelism, or by chance. If
  // the files do not say which, this many ranks have each distinct value.
  int64_t repeats = 1;
  DType dtype = DType::fp32;
  int64_t listings = 0;  // the most additions within one rank's sparse terms
  std::string unseen;    // why the terms are not all of the gradient, if so
};

// One rank's part of one tensor's gradient, as its optimizer got it.
struct GivenGradient {
  int rank = 0;
  std::string name;
  const subject::LedgerEntry* entry = nullptr;
  const PassSum* sum = nullptr;
  // The sum over all ranks that have the tensor, if those are more than the ranks of `sum`. A job
  // may reduce by hand over ranks that its wrappers do not know of.
  const PassSum* wider = nullptr;
  DType dtype = DType::fp32;
};

class StepLedger {
 public:
  // Reads the ledger beside a rank's step file, if it has one that has not been read yet.
  void add(const subject::TraceFile& file);
  // Call it once all ranks are added. The result lives as long as this ledger.
  std::vector<GivenGradient> match();

  const std::map<int, subject::LedgerFile>& files() const { return files_; }
  // A rank's entry for a tensor, or null.
  const subject::LedgerEntry* find(int rank, const std::string& name) const;
  // The ranks whose passes make that rank's gradient of a tensor. Empty stands for all of them.
  std::vector<int> group_of(int rank, const std::string& name) const;
  int64_t passes() const;  // the most on any rank

 private:
  struct Holder {
    std::optional<std::vector<int>> replicas;
    DType dtype = DType::fp32;
  };

  const PassSum& sum_over(const std::vector<int>& ranks, const std::string& name,
                          const Shape& shape);

  std::map<int, subject::LedgerFile> files_;
  std::map<std::pair<int, std::string>, Holder> holders_;
  std::map<std::tuple<std::string, Shape, std::vector<int>>, PassSum> sums_;
};

// The ledgers of the step that is being judged, and of the recorded step before it. The checks that
// need them share one of these, so that each file is held once.
struct RecentLedgers {
  // Takes a trace's step files in order. A file may be given again.
  void add(const subject::TraceFile& file);

  StepLedger now;
  StepLedger last;
  int64_t step = -1;
  int64_t last_step = -1;
};

}  // namespace optbench::verify
