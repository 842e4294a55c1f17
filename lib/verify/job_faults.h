// Collects what is wrong with a recorded job, sets aside what is allowed, and words the rest.
#pragma once

#include <map>

#include "lib/verify/allowances.h"
#include "lib/verify/findings.h"

namespace optbench::verify {

struct JobFault {
  std::string check;              // the name of the check that this fault fails
  std::optional<Allowable> kind;  // what --allow calls it; empty if it cannot be allowed
  std::string reason;             // the same for every tensor that has the fault
  std::string cause;
  Failure place;
};

// As "fc.weight", "fc.weight and fc.bias" or "fc.weight and 7 other tensors".
std::string tensors_in_words(const std::vector<std::string>& names);

// As "; if that is meant, pass --allow edits:fc.weight".
std::string how_to_allow(Allowable kind, const std::vector<std::string>& tensors);

class JobFaults {
 public:
  explicit JobFaults(Allowances allowances) : allowances_(std::move(allowances)) {}

  void add(JobFault fault);
  // Whether --allow declares this kind of fault for the tensor.
  bool covers(Allowable kind, const std::string& tensor) const {
    return allowances_.covers(kind, tensor);
  }
  // The same, for a fault that the job has. If it is declared, the report will list that.
  bool excuses(Allowable kind, const std::string& tensor);

  // Marks each fault's check as failed, and adds that check to the findings if they lack it.
  void add_to(Findings& findings) const;

 private:
  // The earliest fault with one reason, and all the tensors that have it.
  struct Alike {
    JobFault first;
    std::vector<std::string> tensors;

    std::string cause() const;
  };

  Allowances allowances_;
  std::vector<Alike> faults_;  // one for each reason, in the order that they were found
  std::map<Allowable, std::vector<std::string>> allowed_;
};

}  // namespace optbench::verify
